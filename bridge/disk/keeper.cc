#include "bridge/disk/keeper.h"

#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/text.h"
#include "bridge/disk/weights_file.h"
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

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::Start(
    const std::string& directory, uint64_t kept, Device& device,
    Staging& staging, WeightStore& store) {
  absl::StatusOr<WeightsDir> opened = WeightsDir::Open(directory, kept);
  RETURN_IF_ERROR(WithContext("--weights-dir", opened.status()));
  std::unique_ptr<Keeper> self(
      new Keeper(*std::move(opened), device, staging, store));
  store.TrackUnsaved();
  self->thread_ = std::thread(&Keeper::Run, self.get());
  spdlog::info("weights in {}", directory);
  return self;
}

Keeper::~Keeper() {
  give_up_at_ = After(kLastWriteSeconds);
  stopping_ = true;
  thread_.join();
}

void Keeper::NoteLedger(std::string id) {
  errands_.Push([this, id = std::move(id)] {
    if (std::exchange(ledger_id_, id) == id) return;
    for (const std::string& folder : directory_.Foreign(id)) {
      spdlog::warn("{} belongs to another ledger: it is not served or removed",
                   folder);
    }
  });
}

void Keeper::Restore(v1::Restore order, Send answer) {
  errands_.Push([this, order = std::move(order), answer = std::move(answer)] {
    v1::AttendRequest news;
    *news.mutable_restored() = Answer(order);
    answer(std::move(news));
  });
}

void Keeper::Run() {
  while (!stopping_) {
    const auto errand =
        errands_.Pop(After(kLookSeconds)).value_or(std::nullopt);
    SaveAll(/*last=*/false);  // First, since the errand may be to read that.
    if (errand && !stopping_) (*errand)();
  }
  SaveAll(/*last=*/true);
}

std::string Keeper::Failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Keeper::SaveAll(bool last) {
  std::string failure;
  for (const WeightStore::Unsaved& version : store_.ListUnsaved()) {
    Setback& setback = setbacks_[version.label.run()];
    if (last || Clock::now() >= setback.retry_at) TrySave(version, setback);
    if (failure.empty()) failure = setback.failure;
  }
  const std::lock_guard lock(mutex_);
  failure_ = std::move(failure);
}

void Keeper::TrySave(const WeightStore::Unsaved& version, Setback& setback) {
  const std::string& run = version.label.run();
  const std::string what =
      fmt::format("run {}: version {}", Quoted(run), version.label.number());
  const absl::Status saved = Save(version);
  if (saved.ok()) {
    spdlog::info("{} is on disk", what);
  } else if (absl::IsAborted(saved)) {
    spdlog::warn("{} is not on disk: {}", what, MessageOf(saved));
  } else {
    setback.failure =
        fmt::format("{} is NOT on disk, and a restart loses it: {}", what,
                    Printable(MessageOf(saved)));
    spdlog::error("{}", setback.failure);
    setback.pause = std::clamp(2 * setback.pause, 0.5, kLongestRetrySeconds);
    setback.retry_at = After(setback.pause);
    return;
  }
  setback = {};
  store_.Settle(run, version.draft);
}

absl::Status Keeper::CheckWorthSaving(const WeightStore::Unsaved& version) {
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
absl::Status Keeper::Save(const WeightStore::Unsaved& version) {
  const std::string& run = version.label.run();
  const std::shared_ptr<const void> saving = store_.Saving(run, version.draft);
  ASSIGN_OR_RETURN(const auto window, window_.Get(kWindow, Location::kHost));
  const auto fill = [&](uint64_t offset, uint64_t size) -> absl::Status {
    RETURN_IF_ERROR(CheckWorthSaving(version));
    // Each time, since other sidecars may be filling the same disk.
    RETURN_IF_ERROR(
        directory_.CheckRoom(version.storage->holding.size - offset));
    const auto pin = store_.Access(run, version.draft);
    if (!pin.ok()) {
      return absl::AbortedError("its buffer was needed before it was written");
    }
    return CopyOn(device_, (*pin)->buffer->data() + offset, window->data(),
                  size);
  };
  RETURN_IF_ERROR(directory_.CheckRoom(0));
  return directory_.Put(version.label, version.draft, [&](const File& file) {
    return WriteWeightsFile(file, version.label, version.draft,
                            *version.storage,
                            {{window->host_data(), kWindow}, fill});
  });
}

v1::Restored Keeper::Answer(const v1::Restore& order) {
  std::erase_if(answers_, [&](const auto& entry) {
    return !store_.Access(entry.second.run(), entry.first).ok();
  });
  if (answers_.contains(order.draft())) return answers_[order.draft()];

  const v1::WeightsLabel& label = order.label();
  v1::Restored answer;
  answer.set_run(label.run());
  answer.set_draft(order.draft());
  const absl::Status outcome =
      directory_.Get(label, [&](const std::filesystem::path& path) {
        absl::Status read = Read(path, order, answer);
        if (read.ok()) {
          spdlog::info("run {}: read {}", Quoted(label.run()), path.native());
        } else if (!absl::IsAborted(read) && !absl::IsUnavailable(read)) {
          spdlog::error("run {}: version {} cannot come from disk: {}",
                        Quoted(label.run()), label.number(), MessageOf(read));
        }
        return read;
      });
  if (outcome.ok()) return answers_[order.draft()] = answer;
  *answer.mutable_failure() = ToProto(outcome);
  for (const uint64_t number : directory_.Older(label)) {
    answer.add_older(number);
  }
  return answer;
}

absl::Status Keeper::Read(const std::filesystem::path& path,
                          const v1::Restore& order, v1::Restored& answer) {
  const std::string& run = order.label().run();
  ASSIGN_OR_RETURN(const Definition definition, FromProto(order.definition()));
  ASSIGN_OR_RETURN(const WeightsFile file,
                   WeightsFile::Open(path, order.label(), definition));
  ASSIGN_OR_RETURN(const auto window, window_.Get(kWindow, Location::kHost));
  bool whole = false;
  const absl::Cleanup end = [&] { store_.EndRestore(run, whole); };
  RETURN_IF_ERROR(store_.BeginRestore(run, order.draft(), file.storage()));
  const auto take = [&](uint64_t offset, uint64_t size) -> absl::Status {
    if (stopping_) return absl::AbortedError("the sidecar is stopping");
    ASSIGN_OR_RETURN(const WeightStore::Pin pin, store_.AccessRestore(run));
    return CopyOn(device_, window->data(), pin->buffer->data() + offset, size);
  };
  RETURN_IF_ERROR(file.Read({{window->host_data(), kWindow}, take}));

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
