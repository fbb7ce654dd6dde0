// A segmenter's mask from its small scores, in AVX2. tasks/winners.py does the same in NumPy.
// Both functions return 0 if memory ran out.
#include "query_scores.h"

namespace {

// The pixels from `start` on whose cells lie within one tile. Each pixel has two cells, and they never fall.
Axis within_a_tile(const Axis& axis, size_t start) {
  const size_t end_cell = axis.cells[2 * start] + kSide;
  size_t end = start + 1;
  while (end < axis.pixels && static_cast<size_t>(axis.cells[2 * end + 1]) < end_cell) ++end;
  return part_of(axis, start, end - start);
}

}  // namespace

// `scores` is [classes][height][width].
extern "C" __attribute__((visibility("default"))) int swin_deploy_winners(
    const float* scores, size_t classes, size_t height, size_t width, const Axis* rows, const Axis* columns,
    uint8_t* mask, size_t row_bytes, size_t pixel_bytes) {
  const Scratch<Row> scratch(height + width);
  const Scratch<size_t> indices(classes);
  if (!scratch.items || !indices.items) return 0;
  for (size_t index = 0; index < classes; ++index) indices[index] = index;
  const Patch whole{scores, height * width, width, height, width};
  mark_winners(whole, {indices.items, classes}, *rows, *columns, {mask, row_bytes, pixel_bytes}, scratch.items);
  return 1;
}

// `logits` is [queries][height][width], and `shares` is [queries][classes]. The first two axes lead from the logits to
// the grid of the scores, and the other two, which are bilinear, from there to the mask.
extern "C" __attribute__((visibility("default"))) int swin_deploy_winners_of_queries(
    const float* logits, size_t queries, size_t height, size_t width, const float* shares, size_t classes,
    const Axis* grid_rows, const Axis* grid_columns, const Axis* rows, const Axis* columns, uint8_t* mask,
    size_t row_bytes, size_t pixel_bytes) {
  QueryScores tile({logits, height * width, width, height, width}, queries, shares, classes);
  if (!tile.has_memory()) return 0;
  const Mask whole{mask, row_bytes, pixel_bytes};
  Row scratch[2 * kSide];
  for (size_t top = 0; top < rows->pixels;) {
    const Axis down = within_a_tile(*rows, top);
    for (size_t left = 0; left < columns->pixels;) {
      const Axis across = within_a_tile(*columns, left);
      const size_t first_row = down.cells[0], first_column = across.cells[0];
      const Classes contenders = tile.contenders({*grid_rows, first_row}, {*grid_columns, first_column});
      mark_winners(tile.scores(first_row, first_column), contenders, down, across, whole.from(top, left), scratch);
      left += across.pixels;
    }
    top += down.pixels;
  }
  return 1;
}
