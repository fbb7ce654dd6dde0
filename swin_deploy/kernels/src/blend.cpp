// Planes of floats at another size, in AVX2. images/resample.py does the same in NumPy.
#include "tiles.h"

// `source` is [planes][height][width], and `target` is [planes][rows][columns]. Returns 0 if memory ran out.
extern "C" __attribute__((visibility("default"))) int swin_deploy_blend(const float* source, size_t planes,
                                                                        size_t height, size_t width, const Axis* rows,
                                                                        const Axis* columns, float* target) {
  const Scratch<Row> matrix(width), widened(height);
  if (!matrix.items || !widened.items) return 0;
  const Patch whole{source, height * width, width, height, width};
  for (size_t left = 0; left < columns->pixels; left += kSide) {
    const Stretch across(*columns, left);
    spread(across, matrix.items);
    for (size_t top = 0; top < rows->pixels; top += kSide) {
      const Stretch down(*rows, top);
      for (size_t plane = 0; plane < planes; ++plane) {
        resample_across(whole.read_by(down, across), plane, matrix.items, widened.items);
        for (size_t y = 0; y < down.pixels; ++y) {
          __m256 sums[kVectors];
          resample_down(down, y, widened.items, sums);
          float* const row = target + (plane * rows->pixels + top + y) * columns->pixels + left;
          for (size_t v = 0; v * kLanes < across.pixels; ++v) {
            _mm256_maskstore_ps(row + v * kLanes, first_lanes(across.pixels - v * kLanes), sums[v]);
          }
        }
      }
    }
  }
  return 1;
}
