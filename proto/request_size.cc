#include "proto/request_size.h"

#include <fmt/core.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

namespace unstick {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

bool HoldsVarints(const pb::FieldDescriptor& field) {
  const auto type = static_cast<Wire::FieldType>(field.type());
  return Wire::WireTypeForFieldType(type) == Wire::WIRETYPE_VARINT;
}

// Takes a message's fields off `left`. False if it is malformed, or has more.
bool CountFields(pb::io::CodedInputStream& input, const pb::Descriptor& type,
                 int64_t& left) {
  while (const uint32_t tag = input.ReadTag()) {
    const Wire::WireType kind = Wire::GetTagWireType(tag);
    // No message has groups, and skipping one would leave its fields uncounted.
    if (--left < 0 || kind == Wire::WIRETYPE_START_GROUP) return false;
    if (kind != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&input, tag)) return false;
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length)) return false;
    const auto* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field != nullptr && field->message_type() != nullptr) {
      const auto outer = input.PushLimit(length);
      if (!CountFields(input, *field->message_type(), left)) return false;
      input.PopLimit(outer);
      continue;
    }
    if (field != nullptr && HoldsVarints(*field)) left -= length / 8;
    if (left < 0 || !input.Skip(length)) return false;
  }
  return input.ConsumedEntireMessage();
}

}  // namespace

grpc::Status CheckRequestSize(grpc::ByteBuffer* buffer,
                              const pb::MessageLite& message) {
  // A field takes two bytes or more.
  if (buffer == nullptr || buffer->Length() <= 2 * kMaxRequestFields ||
      !message.GetTypeName().ends_with("Request")) {
    return grpc::Status::OK;
  }
  const pb::Descriptor& type =
      *dynamic_cast<const pb::Message&>(message).GetDescriptor();
  grpc::ProtoBufferReader reader(buffer);
  pb::io::CodedInputStream input(&reader);
  int64_t left = kMaxRequestFields;
  if (CountFields(input, type, left)) return grpc::Status::OK;
  return {grpc::StatusCode::INVALID_ARGUMENT,
          left >= 0
              ? "the request is malformed"
              : fmt::format("the request's fields are above the limit of {}",
                            kMaxRequestFields)};
}

}  // namespace unstick
