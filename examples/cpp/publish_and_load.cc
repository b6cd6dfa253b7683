// Publishes one tensor to a running `unstick serve`, and loads half of it back.
#include <cstdio>
#include <vector>

#include "clients/cpp/publisher.h"
#include "clients/cpp/subscriber.h"

namespace {

absl::Status Run() {
  using unstick::Dtype;
  const unstick::Shape shape = {4, 1000};

  const std::vector<float> masters(4000, 0.02F);
  const unstick::MasterTensor tensor = {"w", Dtype::kFloat32, shape,
                                        masters.data()};
  ASSIGN_OR_RETURN(const auto publisher,
                   unstick::Publisher::Connect({.run = "example"}));
  RETURN_IF_ERROR(publisher->Publish({&tensor, 1}, /*step=*/7).status());

  std::vector<uint16_t> columns(2000);
  const unstick::TargetTensor target = {"w", Dtype::kBfloat16, shape,
                                        columns.data(),
                                        unstick::Box{{0, 500}, {4, 500}}};
  ASSIGN_OR_RETURN(
      const auto subscriber,
      unstick::Subscriber::Connect({.run = "example", .name = "engine-0"}));
  ASSIGN_OR_RETURN(const auto version, subscriber->LoadInto({&target, 1}));
  fmt::print("holding version {}, of step {}\n", version.number(),
             version.step());
  return absl::OkStatus();
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape)
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
