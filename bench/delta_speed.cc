// The delta code's size, and its speed on one core.
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <vector>

#include "base/wait.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/simd.h"
#include "kernels/delta/delta.h"

namespace unstick {
namespace {

constexpr size_t kPiece = size_t{1} << 22;  // A sidecar's default chunk.
constexpr uint64_t kKey = 1;
constexpr int kRepeats = 7;
constexpr double kLeastSpeed = 0.5;

struct Versions {
  std::vector<std::byte> base;
  std::vector<std::byte> next;
  Draw first;
  Draw second;
};

struct Measured {
  double bits = 0;
  double encoding = 0;  // In G weights a second, like the next.
  double decoding = 0;
  bool lossless = true;
};

std::vector<std::byte> Served(const std::vector<float>& masters, Draw draw) {
  std::vector<std::byte> served(2 * masters.size());
  const PassJob job = {
      .strip = {0, masters.size()},
      .rounded = true,
      .key = kKey,
      .source = reinterpret_cast<const std::byte*>(masters.data()),
      .served = served.data()};
  cpu::RoundOnly({&job, 1}, draw, 1);
  return served;
}

double Median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

Measured Measure(const Versions& versions) {
  const auto& [base, next, first, second] = versions;
  const size_t weights = base.size() / 2;
  const auto speed = [&](Clock::time_point start) {
    return static_cast<double>(weights) / SecondsSince(start) / 1e9;
  };
  Measured measured;
  std::vector<double> encoding;
  std::vector<double> decoding;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    std::vector<std::byte> held = base;
    std::vector<std::string> codes;
    Clock::time_point start = Clock::now();
    for (size_t at = 0; at < weights; at += kPiece) {
      delta::Change change = {&base[2 * at], {&next[2 * at], 2 * kPiece}};
      if (first.tick != second.tick)
        change.redraw = {kKey, first.tick, second.tick, at, kPiece};
      codes.push_back(delta::Encode({&change, 1}, 1));
    }
    encoding.push_back(speed(start));
    start = Clock::now();
    size_t bytes = 0;
    for (size_t i = 0; i < codes.size(); ++i) {
      const std::span piece(&held[2 * i * kPiece], 2 * kPiece);
      measured.lossless &=
          delta::Apply(std::as_bytes(std::span(codes[i])), {&piece, 1}, 1);
      bytes += codes[i].size();
    }
    decoding.push_back(speed(start));
    measured.lossless &= held == next;
    measured.bits =
        8 * static_cast<double>(bytes) / static_cast<double>(weights);
  }
  measured.encoding = Median(encoding);
  measured.decoding = Median(decoding);
  return measured;
}

bool Report(size_t weights) {
  std::mt19937_64 random(std::random_device{}());
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> before(weights);
  for (float& weight : before) weight = normal(random);
  std::vector<float> after = before;
  for (float& weight : after) weight += random() % 2 == 0 ? 3e-7F : -3e-7F;

  fmt::print(
      "{} weights on one {} core; speeds in G weights/s, with a target of {}\n"
      "mode          bits  target  encode  decode\n",
      weights, cpu::SimdTarget(), kLeastSpeed);
  bool all_met = true;
  for (const auto& [mode, most] : {std::pair(Mode::kStochastic, 1.3),
                                   {Mode::kHeld, 0.2},
                                   {Mode::kNearest, 0.2}}) {
    const Draw first = DrawForStep({.mode = mode}, 1);
    const Draw second = DrawForStep({.mode = mode}, 2);
    const Measured one =
        Measure({Served(before, first), Served(after, second), first, second});
    const bool met =
        one.bits <= most && std::min(one.encoding, one.decoding) >= kLeastSpeed;
    fmt::print("{:<11}{:7.3f}{:8.1f}{:8.2f}{:8.2f}  {}\n", ModeName(mode),
               one.bits, most, one.encoding, one.decoding,
               !one.lossless ? "WRONG" : (met ? "met" : "MISSED"));
    all_met &= met && one.lossless;
  }
  return all_met;
}

}  // namespace
}  // namespace unstick

int main() {
  // Two versions outgrow the cache.
  return unstick::Report(16 * unstick::kPiece) ? EXIT_SUCCESS : EXIT_FAILURE;
}
