// Numbers in Exp-Golomb codes, lowest bit first. One of order k takes k + 1
// bits below 2^k, and two more each time it doubles.
#ifndef UNSTICK_KERNELS_DELTA_BITS_H_
#define UNSTICK_KERNELS_DELTA_BITS_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/core/portable.h"

namespace unstick::delta {

static_assert(std::endian::native == std::endian::little);

// Numbers are below 2^16, and orders below 16.
class BitWriter {
 public:
  // A call writes this far past size(), at most.
  static constexpr size_t kReach = 8;

  explicit BitWriter(std::byte* to) : to_(to) {}

  void Put(uint32_t number, int order) {
    const uint64_t raised = number + (uint64_t{1} << order);
    const int width = 63 - std::countl_zero(raised);
    const int zeros = width - order;
    // The top bit goes first, where it ends the zeros.
    pending_ |= ((raised ^ (uint64_t{1} << width)) * 2 + 1) << (used_ + zeros);
    used_ += zeros + 1 + width;
    StoreUnaligned(pending_, to_ + full_);
    full_ += used_ / 8;
    pending_ >>= used_ & ~7U;
    used_ %= 8;
  }

  size_t size() const { return full_ + (used_ > 0 ? 1 : 0); }

 private:
  std::byte* to_;
  size_t full_ = 0;
  uint64_t pending_ = 0;
  unsigned used_ = 0;
};

// Any bytes give some numbers, and those past the end read as zero.
class BitReader {
 public:
  explicit BitReader(std::span<const std::byte> from) : from_(from) {}

  uint64_t Get(int order) {
    constexpr uint64_t kLongest = uint64_t{1} << 17;
    const uint64_t bits = Peek();
    const int zeros = std::countr_zero(bits | kLongest);
    const uint64_t top = uint64_t{1} << (zeros + order);
    position_ += 2 * zeros + order + 1;
    return top + ((bits >> (zeros + 1)) & (top - 1)) - (uint64_t{1} << order);
  }

  // Whether the last number ended in the last byte.
  bool AtEnd() const { return CeilDiv(position_, 8) == from_.size(); }

 private:
  uint64_t Peek() const {
    const size_t at = position_ / 8;
    if (at + 8 <= from_.size()) [[likely]] {
      return LoadUnaligned<uint64_t>(&from_[at]) >> (position_ % 8);
    }
    uint64_t bits = 0;
    if (at < from_.size()) std::memcpy(&bits, &from_[at], from_.size() - at);
    return bits >> (position_ % 8);
  }

  std::span<const std::byte> from_;
  size_t position_ = 0;
};

}  // namespace unstick::delta

#endif  // UNSTICK_KERNELS_DELTA_BITS_H_
