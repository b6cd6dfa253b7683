// Brings one run's versions back from the sidecars' disks: the current one
// whenever it is not in memory and no step is under way, unless it has given
// way and nobody uses it, and an older one while somebody asks for it. The
// coordinator's lock guards it.
#ifndef UNSTICK_BRIDGE_COORDINATOR_RESTORER_H_
#define UNSTICK_BRIDGE_COORDINATOR_RESTORER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "bridge/coordinator/assembly.h"
#include "bridge/coordinator/holdings.h"
#include "bridge/coordinator/ledger.h"

namespace unstick {

// One try at one version. Sidecars may come and go while it lasts.
class Restoration {
 public:
  Restoration(Holdings& holdings, v1::Version record,
              std::shared_ptr<const Definition> definition, bool current);

  uint64_t number() const { return record_.number(); }
  uint64_t draft() const { return draft_; }
  bool installed() const { return installed_; }

  // Asks whoever has not been asked, and installs the version once it is whole.
  void Advance();
  void Take(const std::string& member, const v1::Restored& answer);

  // The quoted names of the sidecars that have yet to answer.
  std::vector<std::string> Awaited() const;
  // Why the answers so far do not make the version. Empty if they do.
  std::string Shortfall() const;

 private:
  struct Reader {
    Cluster::KeepingMember member;
    std::optional<RestoredPart> part = {};
    absl::Status failure = {};
    bool asked = false;  // And has yet to answer.
  };

  // `insist` also asks those who had no file or no room.
  void AskMembers(bool insist);
  absl::Status Install();

  Holdings& holdings_;
  const v1::Version record_;
  const std::shared_ptr<const Definition> definition_;
  const bool current_;
  const uint64_t draft_;

  std::map<std::string, Reader> readers_;  // By id.
  std::set<uint64_t> older_;
  std::optional<uint64_t> changes_seen_;
  std::optional<Clock::time_point> ask_again_at_;
  double pause_ = 1;  // Before insisting.
  Clock::time_point insist_at_ = After(pause_);
  std::string last_warning_;
  bool news_ = false;
  bool installed_ = false;
  absl::Status verdict_;
};

class Restorer {
 public:
  using Record = absl::StatusOr<v1::Version>;  // As the ledger gives it.
  enum class Search : uint8_t { kNotComing, kOnItsWay, kNeedsRecord };

  Restorer(const RunRecord& run, Holdings& holdings)
      : run_(run), holdings_(holdings) {}

  // Call it many times a second.
  void Tend();
  // Somebody wants this version. Says whether it comes from disk. `record` is
  // null until it is asked for, since the caller must let go of the lock to
  // read it.
  Search Seek(uint64_t number, const Record* record);
  void Take(const std::string& member, const v1::Restored& answer);
  // A step begins, and needs the buffers.
  void Yield() { End(current_); }
  // Gives up a try at the current version that has failed, for a new one.
  void Retry();

  // Null unless that version is being tried, or has just been.
  const Restoration* Find(uint64_t number) const;

 private:
  void TendCurrent();
  void End(std::optional<Restoration>& restoration);
  bool IsReading(const Restoration& restoration) const;

  const RunRecord& run_;
  Holdings& holdings_;
  std::optional<Restoration> current_;
  std::optional<Restoration> older_;
  Clock::time_point older_wanted_;
  Clock::time_point older_read_;        // When it was last seen being read.
  std::pair<uint64_t, uint64_t> seen_;  // The cluster's changes, the revision.
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_RESTORER_H_
