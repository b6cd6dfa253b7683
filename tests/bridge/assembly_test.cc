#include "bridge/coordinator/assembly.h"

#include <gmock/gmock.h>

namespace unstick {
namespace {

RestoredPart PartWith(FlatRange range, uint64_t tile, uint64_t digest) {
  RestoredPart part;
  part.holding.extents.push_back({0, range, tile});
  part.digests.emplace_back().Add(digest);
  return part;
}

TEST(AssemblyTest, TilesAreUsedOnlyOnceTheyAddUpToTheLedgersDigest) {
  const Manifest manifest({Tensor{"w", {10}}});
  const RestoredPart whole = PartWith({0, 10}, kWhole, 7);
  const RestoredPart first = PartWith({0, 5}, 0, 3);
  const RestoredPart second = PartWith({5, 5}, 1, 4);
  const RestoredPart wrong = PartWith({0, 5}, 0, 99);
  const std::string digest = ToHex(ModelDigest(manifest, whole.digests));
  const auto assemble = [&](const std::vector<const RestoredPart*>& parts) {
    return Assemble(manifest, digest, parts);
  };
  EXPECT_THAT(assemble({&wrong, &whole}).value().parts,
              testing::ElementsAre(1));
  EXPECT_THAT(assemble({&first, &whole, &second}).value().parts,
              testing::ElementsAre(0, 1, 2));
  EXPECT_TRUE(absl::IsDataLoss(assemble({&wrong, &whole, &second}).status()));
  EXPECT_TRUE(absl::IsNotFound(assemble({&first}).status()));
}

}  // namespace
}  // namespace unstick
