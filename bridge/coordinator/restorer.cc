#include "bridge/coordinator/restorer.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

// An older version goes on being read for this long after the last request,
// and then stays for that long, for the other ranks of whoever asked.
constexpr double kUnwantedReadSeconds = 60;
constexpr double kLingerSeconds = 5;
constexpr double kLongestPauseSeconds = 30;

absl::StatusOr<RestoredPart> PartOf(const v1::Restored& answer,
                                    const Manifest& manifest) {
  if (answer.has_failure()) return FromProto(answer.failure());
  RestoredPart part;
  ASSIGN_OR_RETURN(part.holding, FromProto(answer.holding(), manifest));
  ASSIGN_OR_RETURN(part.digests,
                   FromBytes<Digest>(answer.digests(),
                                     part.holding.extents.size(), "digests"));
  part.origin = answer.origin();
  return part;
}

}  // namespace

Restoration::Restoration(Holdings& holdings, v1::Version record,
                         std::shared_ptr<const Definition> definition,
                         bool current)
    : holdings_(holdings),
      record_(std::move(record)),
      definition_(std::move(definition)),
      current_(current),
      draft_(holdings.BeginRestore()) {}

void Restoration::AskMembers(bool insist) {
  const auto members = holdings_.cluster().KeepingMembers();
  const bool lost_any =
      std::erase_if(readers_, [&](const auto& entry) {
        const auto member = members.find(entry.first);
        return member == members.end() ||
               member->second.admission != entry.second.member.admission;
      }) > 0;
  // On a shared disk, another sidecar can take a lost one's part.
  std::erase_if(readers_, [&](const auto& entry) {
    const absl::Status& failure = entry.second.failure;
    return absl::IsUnavailable(failure) ||
           (lost_any && absl::IsNotFound(failure));
  });
  news_ |= lost_any;

  v1::Restore order;
  *order.mutable_label() = holdings_.LabelOf(record_);
  *order.mutable_definition() = ToProto(*definition_, /*with_files=*/false);
  order.set_draft(draft_);
  for (const auto& [id, member] : members) {
    const auto [entry, is_new] = readers_.try_emplace(id, Reader{member});
    Reader& reader = entry->second;
    const bool may_change = absl::IsNotFound(reader.failure) ||
                            absl::IsResourceExhausted(reader.failure);
    if (is_new || (insist && may_change && !reader.asked)) {
      reader.asked = true;
      holdings_.OrderRestore(id, order);
    }
  }
}

void Restoration::Advance() {
  const uint64_t changes = holdings_.cluster().changes();
  // A file may be late, or still locked by a sidecar that is stopping.
  const bool insist = current_ && !verdict_.ok() && Clock::now() >= insist_at_;
  if (insist) {
    pause_ = std::min(2 * pause_, kLongestPauseSeconds);
    insist_at_ = After(pause_);
  }
  if (std::exchange(changes_seen_, changes) != changes || insist ||
      (ask_again_at_ && Clock::now() >= *ask_again_at_)) {
    ask_again_at_.reset();
    AskMembers(insist);
  }
  if (!std::exchange(news_, false)) return;
  const bool served = installed_ && verdict_.ok();
  verdict_ = Install();
  if (verdict_.ok() && !served) {
    spdlog::info("run {}: version {} is back from disk", Quoted(record_.run()),
                 number());
  } else if (!verdict_.ok() && !readers_.empty() && Awaited().empty() &&
             std::exchange(last_warning_, Shortfall()) != Shortfall()) {
    spdlog::warn("run {}: version {} {}: {}", Quoted(record_.run()), number(),
                 holdings_.Find(number()) == nullptr
                     ? "is not back from disk"
                     : "is served without the parts that were read last",
                 last_warning_);
  }
}

void Restoration::Take(const std::string& member, const v1::Restored& answer) {
  const auto entry = readers_.find(member);
  if (entry == readers_.end()) return;
  Reader& reader = entry->second;
  absl::StatusOr<RestoredPart> part = PartOf(answer, definition_->manifest);
  reader.asked = false;
  reader.failure = part.status();
  reader.part.reset();
  if (part.ok()) reader.part = *std::move(part);
  if (absl::IsUnavailable(reader.failure)) ask_again_at_ = After(0.5);
  older_.insert(answer.older().begin(), answer.older().end());
  news_ = true;
}

absl::Status Restoration::Install() {
  std::vector<const RestoredPart*> parts;
  std::vector<const v1::Holder*> holders;
  for (const auto& [id, reader] : readers_) {
    if (!reader.part) continue;
    parts.push_back(&*reader.part);
    holders.push_back(&reader.member.holder);
  }
  ASSIGN_OR_RETURN(const Assembly assembly,
                   Assemble(definition_->manifest, record_.digest(), parts));
  const auto placed = std::make_shared<Placed>();
  placed->plan =
      std::make_shared<const ShardPlan>(ShardPlan{definition_, {}, {}});
  for (const size_t i : assembly.parts) {
    placed->holders.push_back(*holders[i]);
    placed->placement.holdings.push_back(parts[i]->holding);
  }
  holdings_.InstallRestored(
      {draft_, record_, placed,
       std::make_shared<const std::string>(ToBytes(assembly.tensor_digests))},
      current_);
  installed_ = true;
  return absl::OkStatus();
}

std::vector<std::string> Restoration::Awaited() const {
  std::vector<std::string> names;
  for (const auto& [id, reader] : readers_) {
    if (reader.failure.ok() ? !reader.part
                            : absl::IsUnavailable(reader.failure)) {
      names.push_back(Quoted(reader.member.holder.name()));
    }
  }
  return names;
}

std::string Restoration::Shortfall() const {
  if (verdict_.ok()) return "";
  std::vector<std::string> reasons = {MessageOf(verdict_)};
  // A refused file says more than a missing one, and few reasons are shown.
  for (const bool missing : {false, true}) {
    for (const auto& [id, reader] : readers_) {
      if (reader.failure.ok() || absl::IsNotFound(reader.failure) != missing) {
        continue;
      }
      reasons.push_back(fmt::format("sidecar {}: {}",
                                    Quoted(reader.member.holder.name()),
                                    Printable(MessageOf(reader.failure))));
    }
  }
  std::string text = JoinSome(reasons, "; ");
  if (current_ && !older_.empty()) {
    text += fmt::format(
        "; version {} has files on disk, and can be asked for by its number",
        *older_.rbegin());
  }
  return text;
}

void Restorer::End(std::optional<Restoration>& restoration) {
  if (restoration) holdings_.EndRestore(restoration->draft());
  restoration.reset();
}

bool Restorer::IsReading(const Restoration& restoration) const {
  return !restoration.Awaited().empty() &&
         holdings_.Find(restoration.number()) == nullptr;
}

void Restorer::TendCurrent() {
  Cluster& cluster = holdings_.cluster();
  const std::pair now(cluster.changes(), holdings_.retain().revision());
  if (std::exchange(seen_, now) == now || run_.current.number() == 0 ||
      holdings_.retain().open() != 0 ||
      (holdings_.retain().unused() && !holdings_.gave_way().empty())) {
    return;
  }
  const auto held = [&] {
    return holdings_.Find(run_.current.number()) != nullptr;
  };
  // A holder that was lost may have come back with its memory.
  if (current_ && !current_->installed() && held()) End(current_);
  if (!current_ && !cluster.KeepingMembers().empty() && !held()) {
    current_.emplace(holdings_, run_.current, run_.definition, true);
  }
}

void Restorer::Retry() {
  if (current_ && !current_->installed() && !IsReading(*current_))
    End(current_);
}

void Restorer::Tend() {
  TendCurrent();
  if (current_) current_->Advance();
  if (!older_) return;
  older_->Advance();
  if (IsReading(*older_)) older_read_ = Clock::now();
  if (SecondsSince(older_wanted_) > kUnwantedReadSeconds ||
      SecondsSince(std::max(older_wanted_, older_read_)) > kLingerSeconds) {
    End(older_);
  }
}

Restorer::Search Restorer::Seek(uint64_t number, const Record* record) {
  Tend();
  const bool held = holdings_.Find(number) != nullptr;
  if (!held && number < run_.current.number() && Find(number) == nullptr) {
    // One at a time. Whoever waits for the other one gets a moment to lease it.
    if (older_ && SecondsSince(older_wanted_) < 1) return Search::kOnItsWay;
    if (holdings_.cluster().KeepingMembers().empty()) return Search::kNotComing;
    if (record == nullptr) return Search::kNeedsRecord;
    if (!record->ok()) {
      if (!absl::IsNotFound(record->status()))
        spdlog::warn("{}", MessageOf(record->status()));
      return Search::kNotComing;
    }
    End(older_);
    older_.emplace(holdings_, **record, run_.DefinitionOf(number), false);
    older_->Advance();
  }
  const Restoration* restoration = Find(number);
  const bool reading = restoration != nullptr && IsReading(*restoration);
  if (older_ && older_->number() == number && (held || reading)) {
    older_wanted_ = Clock::now();
  }
  return reading ? Search::kOnItsWay : Search::kNotComing;
}

void Restorer::Take(const std::string& member, const v1::Restored& answer) {
  for (std::optional<Restoration>* each : {&current_, &older_}) {
    if (*each && (*each)->draft() == answer.draft()) {
      (*each)->Take(member, answer);
    }
  }
}

const Restoration* Restorer::Find(uint64_t number) const {
  if (current_ && current_->number() == number) return &*current_;
  return older_ && older_->number() == number ? &*older_ : nullptr;
}

}  // namespace unstick
