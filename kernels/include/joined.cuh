#pragma once
// Buffers that are read as if they were one, concatenated along a dimension. From that dimension inwards they have
// WIDTHS elements each; HAS_LINES says that there are dimensions outside it.

namespace ls {

template <class T, class Offset, bool HAS_LINES, Offset... WIDTHS>
struct Joined {
  const T* parts[sizeof...(WIDTHS)];

  LS_DEVICE const T* operator+(Offset offset) const {
    constexpr Offset widths[] = {WIDTHS...}, whole = (WIDTHS + ...);
    const Offset line = HAS_LINES ? offset / whole : 0, within = offset - line * whole;
    const T* part = parts[0];
    Offset start = 0, width = widths[0], end = width;
#pragma unroll
    for (u32 i = 1; i < sizeof...(WIDTHS); end += widths[i++]) {
      if (within >= end) part = parts[i], start = end, width = widths[i];
    }
    return part + (line * width + within - start);
  }

  LS_DEVICE T operator[](Offset offset) const { return *(*this + offset); }
};

}  // namespace ls
