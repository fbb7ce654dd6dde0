// Cutting a map into patches, for the convolutions that round all of a patch with one scale.
#pragma once

#include "lanes.h"

namespace swin {
namespace {

// One of the patches of a batch of maps, which have at most `height` rows and `breadth` columns.
struct Patch {
  size_t image;
  Range rows, columns;

  Patch(const Map& x, size_t height, size_t breadth, size_t index) {
    const size_t down = ceil_div(x.height, height), across = ceil_div(x.breadth, breadth);
    image = index / (down * across);
    rows = piece(index / across % down, height, x.height);
    columns = piece(index % across, breadth, x.breadth);
  }

  static size_t count(const Map& x, size_t height, size_t breadth) {
    return x.images * ceil_div(x.height, height) * ceil_div(x.breadth, breadth);
  }
};

// Some rows or columns with a neighbour on each side, as far as the map has them.
inline Range with_halo(Range own, size_t length) {
  const size_t first = own.first ? own.first - 1 : 0;
  return {first, least(own.end() + 1, length) - first};
}

}  // namespace
}  // namespace swin
