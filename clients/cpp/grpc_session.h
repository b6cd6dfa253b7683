// A Session over gRPC's asynchronous API, the only one in which a single read
// or write can have a deadline.
#ifndef UNSTICK_CLIENTS_CPP_GRPC_SESSION_H_
#define UNSTICK_CLIENTS_CPP_GRPC_SESSION_H_

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/support/async_stream.h>

#include <memory>
#include <string>
#include <utility>

#include "base/mutex.h"
#include "clients/cpp/connection.h"
#include "proto/grpc_channel.h"

namespace unstick {

template <typename Request, typename Response>
class GrpcSession final : public Session<Request, Response> {
 public:
  // `prepare` is a stub's PrepareAsync method.
  template <typename Prepare>
  GrpcSession(std::string peer, const Prepare& prepare)
      : peer_(std::move(peer)), call_(prepare(&context_, &queue_)) {}

  ~GrpcSession() override {
    // Waits for the sidecar to end the stream, so that whatever this process
    // does next finds the rank gone.
    if (const MutexLock lock(mutex_); started_ && MayWrite(1).ok()) {
      call_->WritesDone(this);
      Complete(1).IgnoreError();
      if (!ended_) End(1).IgnoreError();
    }
    if (posting_) context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  absl::Status Send(const Request& request, double timeout) override {
    const MutexLock lock(mutex_);
    if (!std::exchange(started_, true)) {
      call_->StartCall(this);
      RETURN_IF_ERROR(Complete(timeout));
    }
    RETURN_IF_ERROR(MayWrite(timeout));
    call_->Write(request, this);
    return Complete(timeout);
  }

  absl::StatusOr<Response> Receive(double timeout) override {
    const MutexLock lock(mutex_);
    Response response;
    call_->Read(&response, this);
    reading_ = true;
    const absl::Status status = Complete(timeout);
    reading_ = false;
    RETURN_IF_ERROR(status);
    return response;
  }

  void Post(const Request& request) override {
    const MutexLock lock(mutex_);
    if (!started_ || ended_ || broken_ || (awaiting_ && !reading_)) return;
    // While the owner waits, it is the one that takes events from the queue.
    if (posting_ && !awaiting_) {
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, GrpcDeadline(0)) == kEvent) Posted(ok);
    }
    if (posting_ || broken_) return;
    posting_ = true;
    call_->Write(request, &posting_);
  }

 private:
  static constexpr auto kEvent = grpc::CompletionQueue::GOT_EVENT;

  void Posted(bool ok) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    posting_ = false;
    broken_ = !ok;
  }

  // Waits for the operation with that tag. False if it had to be cancelled.
  bool Await(const void* wanted, double timeout, bool& ok)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto deadline = GrpcDeadline(timeout);
    bool in_time = true;
    awaiting_ = true;
    void* tag = nullptr;
    while (tag != wanted) {
      mutex_.Unlocked([&] {
        in_time = in_time && queue_.AsyncNext(&tag, &ok, deadline) == kEvent;
        if (!in_time) {
          context_.TryCancel();
          queue_.Next(&tag, &ok);
        }
      });
      ended_ |= !in_time;
      if (tag == &posting_) Posted(ok);
    }
    awaiting_ = false;
    return in_time;
  }

  // gRPC takes one write at a time, and none after one has failed.
  absl::Status MayWrite(double timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (ended_) return FromGrpc(grpc::Status::CANCELLED, peer_);
    if (bool ok = false; posting_ && !Await(&posting_, timeout, ok)) {
      return TimedOut("waited {} s for {}", timeout, peer_);
    }
    return broken_ ? End(timeout) : absl::OkStatus();
  }

  absl::Status Complete(double timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    bool ok = false;
    if (!Await(this, timeout, ok)) {
      return TimedOut("waited {} s for {}", timeout, peer_);
    }
    return ok ? absl::OkStatus() : End(timeout);
  }

  absl::Status End(double timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ended_ = true;
    grpc::Status status;
    call_->Finish(&status, this);
    bool ok = false;
    Await(this, timeout, ok);
    return FromGrpc(status.ok() ? grpc::Status::CANCELLED : status, peer_);
  }

  const std::string peer_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> call_;

  Mutex mutex_;
  bool started_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool awaiting_ ABSL_GUARDED_BY(mutex_) =
      false;  // The owner waits on the queue.
  bool reading_ ABSL_GUARDED_BY(mutex_) =
      false;  // What it waits for is no write.
  bool posting_ ABSL_GUARDED_BY(mutex_) =
      false;  // A posted write is in flight. Also that one's tag.
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;  // A posted write has failed.
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_CPP_GRPC_SESSION_H_
