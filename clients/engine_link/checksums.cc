#include "clients/engine_link/checksums.h"

#include <absl/strings/escaping.h>
#include <openssl/evp.h>

#include <algorithm>
#include <memory>

#include "kernels/cpu/parallel.h"

namespace unstick {
namespace {

using Command = v1::EngineLinkCommand;
using TensorBytes = std::span<const std::span<const std::byte>>;

bool Fits(const Command::Rows& rows, TensorBytes tensors) {
  if (rows.tensor() >= tensors.size()) return false;
  if (rows.count() == 0) return true;
  return static_cast<__uint128_t>(rows.count() - 1) * rows.pitch() +
             rows.offset() + rows.width() <=
         tensors[rows.tensor()].size();
}

// Empty if OpenSSL fails.
std::string Checksum(const Command::Recipe& recipe, TensorBytes tensors) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(
      EVP_MD_CTX_new(), EVP_MD_CTX_free);
  bool sound = hash != nullptr &&
               EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr) == 1;
  const auto add = [&](const void* bytes, uint64_t size) {
    sound = sound && EVP_DigestUpdate(hash.get(), bytes, size) == 1;
  };
  for (const Command::Rows& rows : recipe.parts()) {
    for (uint64_t row = 0; row < rows.count(); ++row) {
      add(tensors[rows.tensor()].data() + rows.offset() + row * rows.pitch(),
          rows.width());
    }
  }
  static constexpr char kZeros[4096] = {};
  for (uint64_t done = 0; done < recipe.padding(); done += sizeof(kZeros)) {
    add(kZeros, std::min<uint64_t>(sizeof(kZeros), recipe.padding() - done));
  }
  unsigned char sum[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  if (!sound || EVP_DigestFinal_ex(hash.get(), sum, &size) != 1) return "";
  return absl::BytesToHexString({reinterpret_cast<char*>(sum), size});
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Checksums(const Command::Hash& command,
                                                   TensorBytes tensors) {
  uint64_t bytes = 0;
  for (const Command::Recipe& recipe : command.recipes()) {
    for (const Command::Rows& rows : recipe.parts()) {
      if (!Fits(rows, tensors)) return Internal("a recipe leaves its tensor");
      bytes += rows.count() * rows.width();
    }
  }
  std::vector<std::string> sums(command.recipes_size());
  cpu::ParallelFor(sums.size(), bytes, cpu::DefaultThreads(), [&](size_t i) {
    sums[i] = Checksum(command.recipes(static_cast<int>(i)), tensors);
  });
  if (std::count(sums.begin(), sums.end(), "") > 0) {
    return Internal("OpenSSL cannot compute a SHA-256");
  }
  return sums;
}

}  // namespace unstick
