#include "bridge/disk/disk_store.h"

#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include "base/text.h"
#include "bridge/disk/weights_file.h"
#include "bridge/sidecar/giving_way.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

constexpr uint64_t kWindow = 8 << 20;
constexpr double kLookSeconds = 0.02;  // How soon a new version is noticed.
constexpr double kLongestRetrySeconds = 30;

// `size` is even, since a holding ends on a multiple of 64.
absl::Status CopyOn(Device& device, const std::byte* from, std::byte* to,
                    uint64_t size) {
  const PassJob job = {.strip = {0, size / 2},
                       .dtype = Dtype::kUint16,
                       .source = from,
                       .served = to};
  return device.RunPass({&job, 1}, {}).status();
}

absl::StatusOr<std::vector<Digest>> DigestExtents(Device& device,
                                                  const Storage& storage,
                                                  const std::byte* buffer) {
  const std::vector<Extent>& extents = storage.holding.extents;
  std::vector<PassJob> jobs;
  std::vector<size_t> extent_of_job;
  for (size_t i = 0; i < extents.size(); ++i) {
    const Tensor& tensor =
        storage.definition.manifest.tensors()[extents[i].tensor];
    const std::vector<PassJob> more =
        PackedJobs({.dtype = BitsOfSize(SizeOf(tensor.served_dtype())),
                    .source = buffer + extents[i].offset},
                   Strips(tensor.shape, extents[i].region));
    jobs.insert(jobs.end(), more.begin(), more.end());
    extent_of_job.resize(jobs.size(), i);
  }
  ASSIGN_OR_RETURN(const std::vector<Tally> tallies, device.RunPass(jobs, {}));
  std::vector<Digest> digests(extents.size());
  for (size_t i = 0; i < tallies.size(); ++i) {
    digests[extent_of_job[i]].Add(tallies[i].digest.value());
  }
  return digests;
}

}  // namespace

absl::StatusOr<std::unique_ptr<DiskStore>> DiskStore::Start(
    const std::string& directory, uint64_t kept, Device& device,
    Staging& staging, WeightStore& store) {
  auto opened = WeightsDir::Open(directory, kept);
  RETURN_IF_ERROR(WithContext("--weights-dir", opened.status()));
  std::unique_ptr<DiskStore> self(
      new DiskStore(*std::move(opened), device, staging, store));
  store.TrackUnsaved();
  self->thread_ = std::thread(&DiskStore::Watch, self.get());
  spdlog::info("weights in {}", directory);
  return self;
}

DiskStore::~DiskStore() {
  give_up_at_ = After(kLastWriteSeconds);
  stopping_ = true;
  thread_.join();
}

void DiskStore::TakeWelcome(const v1::Welcome& welcome) {
  const MutexLock lock(mutex_);
  const std::string& id = welcome.ledger_id();
  const bool is_new = std::exchange(ledger_id_, id) != id;
  const std::vector deletions(welcome.deletions().begin(),
                              welcome.deletions().end());
  // No run has this name.
  queues_.Post("", [this, id, is_new, deletions] {
    Remove(id, deletions);
    if (!is_new) return;
    for (const std::string& folder : directory_->Foreign(id)) {
      spdlog::warn("{} belongs to another ledger: it is not served or removed",
                   folder);
    }
  });
}

void DiskStore::Restore(v1::Restore order, Send answer) {
  const std::string run = order.label().run();
  queues_.Post(
      run, [this, run, order = std::move(order), answer = std::move(answer)] {
        SaveAll(run, /*last=*/false);  // The order may be to read that.
        if (stopping_) return;
        v1::ConnectMemberRequest news;
        *news.mutable_restored() = Answer(order, answer);
        answer(std::move(news));
      });
}

void DiskStore::Delete(const v1::Deletion& deletion) {
  const MutexLock lock(mutex_);
  queues_.Post(deletion.run(),
               [this, id = ledger_id_, deletion] { Remove(id, {deletion}); });
}

void DiskStore::Remove(const std::string& ledger_id,
                       const std::vector<v1::Deletion>& deletions) {
  const absl::Status removed = directory_->Remove(ledger_id, deletions);
  if (removed.ok()) return;
  spdlog::error("a deleted run has files left: {}", MessageOf(removed));
}

void DiskStore::Prune(v1::Prune order) {
  const std::string run = order.current().run();
  queues_.Post(run, [this, run, order = std::move(order)] {
    directory_->PruneParts(order.current(), [&](uint64_t version) {
      return std::ranges::count(order.pinned(), version) > 0 ||
             store_.IsPinned(run, version);
    });
  });
}

void DiskStore::Survey(v1::WeightsLabel run, v1::ConnectMemberRequest answer,
                       Send send) {
  surveys_.Post("", [this, run = std::move(run), answer = std::move(answer),
                     send = std::move(send)]() mutable {
    if (stopping_) return;
    directory_->Survey(run, *answer.mutable_surveyed());
    send(std::move(answer));
  });
}

void DiskStore::Watch() {
  while (!stopping_) {
    std::this_thread::sleep_for(Seconds(kLookSeconds));
    StartWrites(/*last=*/false);
  }
  StartWrites(/*last=*/true);
}

void DiskStore::StartWrites(bool last) {
  std::set<std::string> owed;
  for (const WeightStore::Unsaved& version : store_.ListUnsaved())
    owed.insert(version.label.run());
  std::vector<std::shared_ptr<const void>> released;  // Closed after the lock.
  const MutexLock lock(mutex_);
  for (const std::string& run : owed) {
    const bool is_due = Clock::now() >= runs_[run].setback.retry_at;
    if (last || (is_due && queues_.IsIdle(run)))
      queues_.Post(run, [this, run, last] { SaveAll(run, last); });
  }
  for (auto next = runs_.begin(); next != runs_.end();) {
    const auto run = next++;
    if (owed.contains(run->first) || !queues_.IsIdle(run->first)) continue;
    run->second.setback = {};
    if (store_.Knows(run->first)) continue;
    released.push_back(directory_->Release(run->first));
    runs_.erase(run);
  }
}

std::string DiskStore::Failure() {
  const MutexLock lock(mutex_);
  for (const auto& [name, run] : runs_) {
    if (!run.setback.failure.empty()) return run.setback.failure;
  }
  return "";
}

DiskStore::Setback DiskStore::SetbackOf(const std::string& run) {
  const MutexLock lock(mutex_);
  return runs_[run].setback;
}

// Runs write side by side, but only one window is kept for the next.
absl::StatusOr<std::shared_ptr<SharedBuffer>> DiskStore::TakeWindow(
    const Storage& storage) {
  std::shared_ptr<Staging::Area> area;
  {
    const MutexLock lock(mutex_);
    area = std::move(spare_window_);
  }
  if (area == nullptr) area = std::make_shared<Staging::Area>(staging_);
  ASSIGN_OR_RETURN(
      const auto window,
      area->Get(std::clamp<uint64_t>(storage.holding.size, 1, kWindow),
                Location::kHost));
  return std::shared_ptr<SharedBuffer>(window.get(),
                                       [this, area, window](SharedBuffer*) {
                                         const MutexLock lock(mutex_);
                                         if (spare_window_ == nullptr)
                                           spare_window_ = area;
                                       });
}

void DiskStore::SaveAll(const std::string& run, bool last) {
  if (!last && Clock::now() < SetbackOf(run).retry_at) return;
  for (const WeightStore::Unsaved& version : store_.ListUnsaved()) {
    if (version.label.run() == run) TrySave(version);
  }
}

bool DiskStore::HasFile(const WeightStore::Unsaved& version) {
  return WeightsFile::Open(directory_->OwnFile(version.label), version.label,
                           version.storage->definition)
      .ok();
}

void DiskStore::TrySave(const WeightStore::Unsaved& version) {
  if (version.for_pin && HasFile(version)) return store_.Settle(version);
  const std::string& run = version.label.run();
  const std::string what =
      fmt::format("run {}: version {}", Quoted(run), version.label.number());
  const absl::Status saved = Save(version);
  Setback setback;
  if (saved.ok()) {
    spdlog::info("{} is on disk", what);
  } else if (absl::IsAborted(saved)) {
    spdlog::warn("{} is not on disk: {}", what, MessageOf(saved));
  } else {
    setback.failure =
        fmt::format("{} is NOT on disk, and a restart loses it: {}", what,
                    Printable(MessageOf(saved)));
    spdlog::error("{}", setback.failure);
    setback.pause =
        std::clamp(2 * SetbackOf(run).pause, 0.5, kLongestRetrySeconds);
    setback.retry_at = After(setback.pause);
  }
  if (setback.failure.empty()) store_.Settle(version);
  const MutexLock lock(mutex_);
  runs_[run].setback = std::move(setback);
}

absl::Status DiskStore::CheckWorthSaving(const WeightStore::Unsaved& version) {
  if (!stopping_) return absl::OkStatus();
  if (Clock::now() >= give_up_at_) {
    return TimedOut("the stop has waited {} s for the disk", kLastWriteSeconds);
  }
  if (std::ranges::count(store_.ListUnsaved(), version.draft,
                         &WeightStore::Unsaved::draft) == 0) {
    return absl::AbortedError("the stop waits only for the newest");
  }
  return absl::OkStatus();
}

// kAborted if trying again is of no use.
absl::Status DiskStore::Save(const WeightStore::Unsaved& version) {
  const std::string& run = version.label.run();
  const std::shared_ptr<const void> saving = store_.Saving(run, version.draft);
  ASSIGN_OR_RETURN(const auto window, TakeWindow(*version.storage));
  const auto fill = [&](uint64_t offset, uint64_t size) -> absl::Status {
    RETURN_IF_ERROR(CheckWorthSaving(version));
    // Each time, since other sidecars may be filling the same disk.
    RETURN_IF_ERROR(
        directory_->CheckRoom(version.storage->holding.size - offset));
    const auto pin = store_.Access(run, version.draft);
    if (!pin.ok()) {
      return absl::AbortedError("its buffer was needed before it was written");
    }
    return CopyOn(device_, (*pin)->buffer->data() + offset, window->data(),
                  size);
  };
  RETURN_IF_ERROR(directory_->CheckRoom(0));
  return directory_->Put(
      version.label, version.draft,
      [&](const File& file) {
        return WriteWeightsFile(file, version.label, version.draft,
                                *version.storage,
                                {{window->host_data(), window->size()}, fill});
      },
      std::bind_front(&WeightStore::IsPinned, &store_, run));
}

v1::Restored DiskStore::Answer(const v1::Restore& order, const Send& tell) {
  const v1::WeightsLabel& label = order.label();
  {
    const MutexLock lock(mutex_);
    auto& answers = runs_[label.run()].answers;
    std::erase_if(answers, [&](const auto& entry) {
      return !store_.Access(label.run(), entry.first).ok();
    });
    if (answers.contains(order.draft())) return answers[order.draft()];
  }
  v1::Restored answer;
  answer.set_run(label.run());
  answer.set_draft(order.draft());
  const absl::Status outcome =
      directory_->Get(label, [&](const std::filesystem::path& path) {
        absl::Status read = Read(path, order, tell, answer);
        if (read.ok()) {
          spdlog::info("run {}: read {}", Quoted(label.run()), path.native());
        } else if (!absl::IsAborted(read) && !absl::IsUnavailable(read)) {
          spdlog::error("run {}: version {} cannot come from disk: {}",
                        Quoted(label.run()), label.number(), MessageOf(read));
        }
        return read;
      });
  if (outcome.ok()) {
    const MutexLock lock(mutex_);
    return runs_[label.run()].answers[order.draft()] = answer;
  }
  *answer.mutable_failure() = ToProto(outcome);
  for (const uint64_t number : directory_->Older(label)) {
    answer.add_older(number);
  }
  return answer;
}

absl::Status DiskStore::Read(const std::filesystem::path& path,
                             const v1::Restore& order, const Send& tell,
                             v1::Restored& answer) {
  const std::string& run = order.label().run();
  ASSIGN_OR_RETURN(const Definition definition, FromProto(order.definition()));
  ASSIGN_OR_RETURN(const WeightsFile file,
                   WeightsFile::Open(path, order.label(), definition));
  ASSIGN_OR_RETURN(const auto window, TakeWindow(*file.storage()));
  bool whole = false;
  const absl::Cleanup end = [&] { store_.EndRestore(run, whole); };
  MakeRoomFor(store_, run, file.storage()->holding.size, tell);
  RETURN_IF_ERROR(store_.BeginRestore(run, order.draft(), file.storage()));
  const auto take = [&](uint64_t offset, uint64_t size) -> absl::Status {
    if (stopping_) return absl::AbortedError("the sidecar is stopping");
    ASSIGN_OR_RETURN(const WeightStore::Pin pin, store_.AccessRestore(run));
    return CopyOn(device_, window->data(), pin->buffer->data() + offset, size);
  };
  RETURN_IF_ERROR(file.Read({{window->host_data(), window->size()}, take}));

  ASSIGN_OR_RETURN(const WeightStore::Pin pin, store_.AccessRestore(run));
  ASSIGN_OR_RETURN(
      const std::vector<Digest> digests,
      DigestExtents(device_, *file.storage(), pin->buffer->data()));
  *answer.mutable_holding() = ToProto(file.storage()->holding);
  answer.set_digests(ToBytes(digests));
  answer.set_origin(file.origin());
  whole = true;
  return absl::OkStatus();
}

}  // namespace unstick
