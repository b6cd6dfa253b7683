#include "model/saved_model.h"

#include <array>

#include "tests/support/status.h"

namespace unstick::testing {
namespace {

using ::testing::ElementsAre;

Manifest Experts() { return Manifest({{"fused", {2, 4, 3}}, {"norm", {3}}}); }

// Each expert's rows, in two halves.
CheckpointLayout Halves() {
  CheckpointLayout layout;
  for (const uint64_t expert : {0, 1}) {
    for (const uint64_t row : {0, 2}) {
      layout.push_back(
          {"e" + std::to_string(expert) + "." + std::to_string(row),
           {},
           {2, 3},
           false,
           {{"fused", {{expert, row, 0}, {1, 2, 3}}, {{0, 0}, {2, 3}}}}});
    }
  }
  return layout;
}

TEST(SavedModelTest, ARangeIsCutWhereTheTensorsPart) {
  const auto model = SavedModel::Of(Experts(), Halves());
  ASSERT_OK(model);
  EXPECT_EQ(model->manifest().tensors().back().name, "norm");
  std::vector<std::array<uint64_t, 4>> found;
  for (const Stretch& one : model->StretchesOf(0, {5, 8}))
    found.push_back({one.saved, one.in_saved, one.in_run, one.count});
  using Row = std::array<uint64_t, 4>;
  EXPECT_THAT(found,
              ElementsAre(Row{0, 5, 5, 1}, Row{1, 0, 6, 6}, Row{2, 0, 12, 1}));
}

TEST(SavedModelTest, ATransposedPartHasSwappedStrides) {
  SavedTensor tensor = Halves()[0];
  EXPECT_THAT(PlaceOf(tensor, tensor.parts[0]).strides, ElementsAre(1, 3, 1));
  tensor.transposed = true;
  EXPECT_THAT(PlaceOf(tensor, tensor.parts[0]).strides, ElementsAre(1, 1, 2));
}

TEST(SavedModelTest, NothingIsLostRepeatedOrInvented) {
  const auto refuses = [](const auto& edit, const char* cause) {
    CheckpointLayout layout = Halves();
    edit(layout);
    return FailsWith(SavedModel::Of(Experts(), layout), cause);
  };
  EXPECT_TRUE(
      refuses([](auto& l) { l.pop_back(); }, "each element of 'fused'"));
  EXPECT_TRUE(refuses([](auto& l) { l[1].parts = l[0].parts; },
                      "each element of 'fused'"));
  EXPECT_TRUE(
      refuses([](auto& l) { l[0].shape[0] = 3; }, "each element of 'e0.0'"));
  EXPECT_TRUE(refuses([](auto& l) { l[0].name = "norm"; }, "'norm'"));
  EXPECT_TRUE(refuses([](auto& l) { l[0].parts.clear(); }, "no parts"));
  EXPECT_TRUE(
      refuses([](auto& l) { l[0].parts[0].tensor = "x"; }, "no tensor 'x'"));
  EXPECT_TRUE(
      refuses([](auto& l) { l[0].parts[0].source.offset[0] = 2; }, "'fused'"));
  EXPECT_TRUE(refuses(
      [](auto& l) {
        l[0].parts[0].target.extent = {1, 3};
      },
      "other extents"));
}

}  // namespace
}  // namespace unstick::testing
