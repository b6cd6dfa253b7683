#include "figures/named.h"

#include <absl/strings/ascii.h>
#include <google/protobuf/descriptor.h>

#include <string_view>

namespace unstick {

std::vector<Figure> FiguresOf(const google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const auto& reflection = *message.GetReflection();
  std::vector<Figure> figures;
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const Field* field = message.GetDescriptor()->field(i);
    if (field->is_repeated()) continue;
    Figure figure = {field->name(), {}, /*whole=*/true};
    switch (field->cpp_type()) {
      case Field::CPPTYPE_DOUBLE:
        figure = {field->name(), reflection.GetDouble(message, field)};
        break;
      case Field::CPPTYPE_UINT64:
        figure.value = reflection.GetUInt64(message, field);
        break;
      case Field::CPPTYPE_INT64:
        figure.value = reflection.GetInt64(message, field);
        break;
      case Field::CPPTYPE_INT32:
        figure.value = reflection.GetInt32(message, field);
        break;
      default:
        continue;
    }
    if (field->has_presence() && !reflection.HasField(message, field)) {
      figure.value.reset();
    }
    figures.push_back(std::move(figure));
  }
  return figures;
}

std::string AlarmName(v1::AlarmKind kind) {
  constexpr std::string_view kPrefix = "ALARM_KIND_";
  const std::string name = v1::AlarmKind_Name(kind);
  if (name.empty()) return "unknown";  // From a later release.
  return absl::AsciiStrToLower(name.substr(kPrefix.size()));
}

}  // namespace unstick
