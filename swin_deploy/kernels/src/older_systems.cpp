// Two symbols that recent C++ headers refer to, and that the libraries of manylinux_2_28 lack. With private copies, a
// library that was built on a recent system loads on those older ones.
#include <new>

namespace swin {

// Zero makes std::shared_ptr always count atomically.
char is_single_threaded asm("__libc_single_threaded") = 0;

// std::__throw_bad_array_new_length, which std::allocator calls.
[[noreturn]] void throw_bad_length() asm("_ZSt28__throw_bad_array_new_lengthv");
void throw_bad_length() { throw std::bad_array_new_length(); }

}  // namespace swin
