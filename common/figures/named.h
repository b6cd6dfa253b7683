// The figures of a message as plain names and numbers, so that tables, CSV and
// metrics all use the names of the API.
#ifndef UNSTICK_FIGURES_NAMED_H_
#define UNSTICK_FIGURES_NAMED_H_

#include <google/protobuf/message.h>

#include <optional>
#include <string>
#include <vector>

#include "unstick/v1/stats.pb.h"

namespace unstick {

struct Figure {
  std::string name;
  std::optional<double> value;
  bool whole = false;  // A count.
};

// Each field that is one number, in the order of their declaration.
std::vector<Figure> FiguresOf(const google::protobuf::Message& message);

// "masters_bf16"
std::string AlarmName(v1::AlarmKind kind);

}  // namespace unstick

#endif  // UNSTICK_FIGURES_NAMED_H_
