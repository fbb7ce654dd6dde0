// Cutting an operator into tasks.
//
// An operator is a few phases over a run of tokens. With many tokens, each thread takes a chunk through
// all the phases while it is in cache. With too few to share out evenly, the threads share every phase and
// split it by columns or heads, so that each weight is fetched by one core only.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

constexpr size_t kTasksPerThread = 4;

// The rows that a product takes at once.
#ifdef SWIN_AMX
constexpr size_t kRowGrain = 32;
#else
constexpr size_t kRowGrain = kTileRows;
#endif

constexpr size_t kOutputColumns = 96;  // for each task; half is a multiple of both the panel and the tile width

// Enough tokens to hide the fetch of a layer's weights.
constexpr size_t kSmallChunkRows = 49;

constexpr size_t kWidestForOneChunk = 192;

// Wide layers run faster with more tokens, as long as those stay in the second-level cache.
inline size_t chunk_rows(size_t width) { return kSmallChunkRows * least(ceil_div(width, 96), 4); }

// Whether threads that take `step` of `total` units at a time would waste a tenth at most, by idling in the last round.
inline bool shares_evenly(size_t total, size_t step, size_t threads) {
  return 10 * total >= 9 * round_up(total, threads * step);
}

inline bool are_enough_tasks(const Pool& pool, size_t tasks) {
  return tasks >= kTasksPerThread * pool.width() || shares_evenly(tasks, 1, pool.width());
}

// Calls phases(units, pool) so as to cover `total` units of `unit_rows` tokens each.
template <class Phases>
inline void schedule(Pool& pool, size_t total, size_t unit_rows, size_t width, const Phases& phases) {
  const size_t threads = pool.width();
  size_t step = most(chunk_rows(width) / unit_rows, 1);
  if (total < 4 * kTasksPerThread * threads * step) step = most(kSmallChunkRows / unit_rows, 1);
  // Each thread fetches all the weights for its chunks. One chunk repays that only if the layers are narrow.
  const size_t chunks = ceil_div(total, step), fewest = width <= kWidestForOneChunk ? threads : 2 * threads;
  if (chunks < fewest || !shares_evenly(total, step, threads)) return phases(Range{0, total}, pool);
  pool.for_each(chunks, [&](size_t i) { phases(piece(i, step, total), serial_pool()); });
}

// As `schedule`, for rows that are independent of each other. A chunk has `shortest` to `longest` of them.
template <class Phases>
inline void schedule_rows(Pool& pool, size_t total, size_t shortest, size_t longest, const Phases& phases) {
  const size_t threads = pool.width();
  if (total < 2 * threads * shortest) return phases(Range{0, total}, pool);
  const size_t chunks = round_up(most(ceil_div(total, longest), 2 * threads), threads);
  // Chunks differ by one grain at most, so that no thread waits for another's last.
  const auto start = [&](size_t i) { return least(ceil_div(total, kRowGrain) * i / chunks * kRowGrain, total); };
  pool.for_each(chunks, [&](size_t i) {
    if (start(i) < start(i + 1)) phases(Range{start(i), start(i + 1) - start(i)}, serial_pool());
  });
}

// One phase: task(units, column) for each of `columns`, over runs that cover `total` units. A run is a
// multiple of `grain` and about `longest` at most.
template <class Task>
inline void for_blocks(Pool& pool, size_t total, size_t grain, size_t longest, size_t columns, const Task& task) {
  const size_t wanted = pool.width() > 1 ? ceil_div(kTasksPerThread * pool.width(), columns) : 1;
  const size_t step = round_up(ceil_div(total, most(wanted, ceil_div(total, longest))), grain);
  const size_t runs = ceil_div(total, step);
  pool.for_each(runs * columns, [&](size_t i) { task(piece(i % runs, step, total), i / runs); });
}

// Whether there are threads to spare for tasks that are too small to be efficient.
inline bool is_many(const Pool& pool) { return pool.width() > 2; }

// The grain of a product's rows. A few hundred rows would make too few tasks of AMX's.
inline size_t row_grain(const Pool& pool) { return is_many(pool) ? kTileRows : kRowGrain; }

// The columns of a product's task. Threads that share a column each fetch its weights, so many threads get narrow
// columns before they get few rows.
inline size_t task_columns(const Pool& pool, size_t columns) {
  const bool are_few = columns < kTasksPerThread * pool.width() * kOutputColumns;
  return is_many(pool) && are_few ? kOutputColumns / 2 : kOutputColumns;
}

// A phase that multiplies: task(rows, columns) over all of both.
template <class Task>
inline void for_products(Pool& pool, size_t rows, size_t longest, size_t columns, const Task& task) {
  const size_t across = task_columns(pool, columns);
  for_blocks(pool, rows, kTileRows, longest, ceil_div(columns, across),
             [&](Range some, size_t i) { task(some, piece(i, across, columns)); });
}

// A phase that works on whole rows.
template <class Task>
inline void for_rows(Pool& pool, size_t total, const Task& task) {
  for_blocks(pool, total, is_many(pool) ? kStrip : kLanes, total, 1, [&](Range rows, size_t) { task(rows); });
}

}  // namespace
}  // namespace swin
