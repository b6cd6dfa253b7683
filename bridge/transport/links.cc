#include "bridge/transport/links.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "gpu/nccl.h"
#include "gpu/readiness.h"

namespace unstick {

Links::Links(const Device& device, Staging& staging, std::string nccl)
    : card_(device.card()), staging_(staging) {
  start_.set_mps(card_ != nullptr && card_->mps);
  start_.set_gpu(device.card() != nullptr ? device.card()->ordinal
                                          : gpu::kHost);
  start_.set_nccl(std::move(nccl));
}

absl::StatusOr<std::string> Links::Library() const {
  if (card_ == nullptr) return "Gloo";
  RETURN_IF_ERROR(gpu::CheckWholeGpu(*card_));
  ASSIGN_OR_RETURN(const gpu::Nccl nccl, gpu::Nccl::Load(start_.nccl()));
  return "NCCL " + nccl.release;
}

void Links::Resume(Tell tell, std::string ip, double peer_timeout) {
  start_.set_ip(std::move(ip));
  start_.set_peer_timeout_seconds(peer_timeout);
  tell_ = std::move(tell);
}

void Links::Suspend() {
  std::map<uint64_t, std::shared_ptr<Link>> closing;
  {
    const MutexLock lock(mutex_);
    closing.swap(links_);
  }
  for (const auto& [generation, link] : closing) link->Close();
}

void Links::Obey(const v1::ConnectMemberResponse& order) {
  if (order.has_form()) {
    Form(order.form());
  } else if (order.has_pulse()) {
    const MutexLock lock(mutex_);
    delay_ = order.pulse();
  } else if (order.has_connect()) {
    if (const auto link = Find(order.connect().generation()))
      link->Connect(order.connect());
  } else if (const auto link = Find(order.close())) {
    link->Close();
    const MutexLock lock(mutex_);
    links_.erase(
        order.close());  // `link` outlasts the lock, which it may need.
  }
}

void Links::Form(const v1::FormLink& form) {
  const auto report = [this, tell = tell_](v1::LinkReport news) {
    if (news.ready()) {
      const MutexLock lock(mutex_);
      network_ = news.network();
    }
    v1::ConnectMemberRequest request;
    *request.mutable_link() = std::move(news);
    tell(std::move(request));
  };
  *start_.mutable_place() = form;
  auto link = Link::Start(start_, staging_, report);
  if (!link.ok()) {
    v1::LinkReport news;
    news.set_generation(form.generation());
    news.set_broken(Printable(MessageOf(link.status())));
    return report(std::move(news));
  }
  const MutexLock lock(mutex_);
  links_[form.generation()] = *std::move(link);
}

std::shared_ptr<Link> Links::Find(uint64_t generation) {
  const MutexLock lock(mutex_);
  const auto link = links_.find(generation);
  return link != links_.end() ? link->second : nullptr;
}

std::string Links::Network() {
  const MutexLock lock(mutex_);
  return network_;
}

std::string Links::Delay() {
  const MutexLock lock(mutex_);
  return delay_;
}

bool Links::IsTidy() {
  const MutexLock lock(mutex_);
  return std::ranges::all_of(
      links_, [](const auto& entry) { return entry.second->IsTidy(); });
}

}  // namespace unstick
