// libFuzzer's way into the one target of its program.
#include <cstdint>
#include <fstream>

#include "tests/fuzz/target.h"

// Writes the seeds into the folder that UNSTICK_FUZZ_SEEDS names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* folder = std::getenv("UNSTICK_FUZZ_SEEDS");
  if (folder == nullptr) return 0;
  int number = 0;
  for (const std::string& seed : unstick::fuzz::Targets().at(0).seeds()) {
    std::ofstream file(fmt::format("{}/seed-{}", folder, ++number));
    REQUIRE((file << seed).flush().good());
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  unstick::fuzz::Targets().at(0).run(
      {reinterpret_cast<const char*>(data), size});
  return 0;
}
