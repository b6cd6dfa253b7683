// Refuses a request that would take too much memory to parse: two bytes on the
// wire can become a hundred, and gRPC parses before any handler is called.
// Every generated service includes this.
#ifndef UNSTICK_PROTO_REQUEST_SIZE_H_
#define UNSTICK_PROTO_REQUEST_SIZE_H_

#include <google/protobuf/message.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <concepts>
#include <cstdint>
#include <type_traits>

namespace unstick {

// Packed integers count as one field for each eight bytes.
inline constexpr int64_t kMaxRequestFields = 10'000'000;

// Only a type whose name ends in "Request" is limited.
grpc::Status CheckRequestSize(grpc::ByteBuffer* buffer,
                              const google::protobuf::MessageLite& message);

}  // namespace unstick

namespace grpc {

// It is chosen over gRPC's own for being more constrained. Unary calls use
// it with T = MessageLite.
template <class T>
  requires std::derived_from<T, google::protobuf::MessageLite>
class SerializationTraits<
    T, typename std::enable_if<
           std::is_base_of<grpc::protobuf::MessageLite, T>::value>::type> {
 public:
  static Status Serialize(const T& message, ByteBuffer* buffer, bool* owned) {
    return GenericSerialize<ProtoBufferWriter, T>(message, buffer, owned);
  }

  static Status Deserialize(ByteBuffer* buffer, T* message) {
    Status status = unstick::CheckRequestSize(buffer, *message);
    if (status.ok())
      return GenericDeserialize<ProtoBufferReader, T>(buffer, message);
    buffer->Clear();
    return status;
  }
};

}  // namespace grpc

#endif  // UNSTICK_PROTO_REQUEST_SIZE_H_
