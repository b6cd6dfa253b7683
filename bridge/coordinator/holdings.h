// Where one run's weights are: the open draft, the current version, and older
// versions that are leased, are pinned or come from disk. The sidecars keep
// what this tells them to. The coordinator's lock guards it.
#ifndef UNSTICK_BRIDGE_COORDINATOR_HOLDINGS_H_
#define UNSTICK_BRIDGE_COORDINATOR_HOLDINGS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "bridge/coordinator/cluster.h"
#include "bridge/coordinator/readers.h"
#include "model/placement.h"

namespace unstick {

// A plan on its sidecars. Steps share it while neither changes.
struct Placed {
  std::shared_ptr<const ShardPlan> plan;
  std::vector<v1::Holder> holders;
  std::vector<size_t> holder_of_rank;
  Placement placement;
};

struct VersionLease {
  Clock::time_point end;
  Readers readers = {};
  bool needs_holders =
      true;  // Until its readers' copies have all that they read.
  absl::Status failure = {};  // Why a copy will not come.
};

struct HeldVersion {
  // Null unless these are the bits of that version.
  const v1::Version* RecordOf(uint64_t number) const;

  uint64_t draft = 0;
  v1::Version record;
  std::shared_ptr<const Placed> placed;
  std::shared_ptr<const std::string> digests;  // Of its tensors.
  uint64_t definition_number = 0;  // As in ConnectSubscriberResponse.
  std::set<std::string> evicted_by = {};
  bool only_copies = false;  // Its holders have been told to let go of it.
  std::map<uint64_t, VersionLease> leases = {};
  std::vector<v1::Version> earlier = {};  // What it was before a rollback.
};

class Holdings {
 public:
  Holdings(const std::string& run, uint64_t incarnation, Cluster& cluster);

  // A run has one draft at most, which ends in Discard or Install.
  uint64_t OpenDraft(std::shared_ptr<const Placed> placed);
  void DiscardDraft();
  void InstallDraft(const v1::Version& record, std::string digests);
  // Makes a draft that is held the current version too. None may be open.
  void InstallRollback(uint64_t draft, const v1::Version& record,
                       const std::shared_ptr<const Definition>& definition);

  // Its files stay, and so does `draft` in memory, unless that is 0.
  void Pin(const v1::Version& record, uint64_t draft);
  void Unpin(uint64_t version);
  // Lets go of the pinned drafts that these versions' files can stand in for.
  void NoteOnDisk(const std::set<uint64_t>& versions);
  bool HasPinsInMemory() const;

  // As in v1::Retain.
  void SetUse(bool unused, bool idle, bool on_disk);
  // How the current version left memory, if it did so to make room.
  const std::string& gave_way() const { return gave_way_; }

  // A draft that sidecars fill from disk. It is kept until EndRestore, and then
  // like any other. It may be installed again, as its holders change.
  uint64_t BeginRestore();
  void OrderRestore(const std::string& member, const v1::Restore& order);
  void InstallRestored(HeldVersion version, bool current);
  void EndRestore(uint64_t draft);
  v1::WeightsLabel LabelOf(const v1::Version& record) const;

  // Null unless the version can be loaded now.
  const HeldVersion* Find(uint64_t version) const;
  std::vector<bool> Usable(const HeldVersion& held) const;
  // The quoted names of the current version's holders that are lost.
  std::vector<std::string> LostHolders() const;

  // Returns the lease's number.
  uint64_t Lease(uint64_t draft, Clock::time_point end);
  // Null if it has ended.
  VersionLease* FindLease(uint64_t lease);
  // Takes a subscription out of the leases on a draft, or with 0 on any.
  // Returns whether it was in one.
  bool FailClaims(const SubscriptionId& id, uint64_t draft,
                  const absl::Status& reason);
  // Lets the holders reuse the buffers of versions that are read only from
  // copies.
  using HaveWhole =
      std::function<bool(std::span<const SubscriptionId>, uint64_t draft)>;
  void RelieveHolders(const HaveWhole& have_whole);
  // Ends that lease, if it is not 0, and any that have run out.
  void EndLeases(uint64_t lease);
  bool HasLeases() const;
  void NoteEviction(const std::string& member, const v1::Eviction& eviction);

  Cluster& cluster() const { return cluster_; }
  const std::map<uint64_t, HeldVersion>& held() const { return held_; }
  const v1::Retain& retain() const { return retain_; }
  void Remind(const std::string& member);

 private:
  void Announce();
  void MakeCurrent(uint64_t draft);
  bool IsPinned(uint64_t draft) const;
  bool IsWanted(const HeldVersion& held) const;
  bool NeedsHolders(const HeldVersion& held) const;
  uint64_t NumberOf(const std::shared_ptr<const Definition>& definition);

  Cluster& cluster_;
  v1::Retain retain_;
  std::shared_ptr<const Placed> open_;
  std::map<uint64_t, HeldVersion> held_;  // By draft.
  std::set<std::string> told_;            // The holders at the last change.
  std::set<uint64_t> restoring_;          // Drafts.
  // By draft, the members that were ordered to restore it. Any may have a part.
  std::map<uint64_t, std::set<std::string>> readers_;
  std::map<uint64_t, v1::Retain::Pin> pins_;  // By version.
  std::string gave_way_;
  std::weak_ptr<const Definition> definition_;  // The last to be numbered.
  uint64_t definition_number_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_HOLDINGS_H_
