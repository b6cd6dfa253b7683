#include "bridge/coordinator/disk_survey.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "bridge/coordinator/assembly.h"
#include "bridge/disk/weights_file.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

constexpr double kSurveySeconds = 2;  // Below a member's patience.

// For each sidecar, the parts of that version that it could read.
std::vector<std::vector<RestoredPart>> PartsOnOffer(
    const std::vector<v1::Surveyed>& answers, const v1::Version& version,
    const Definition& definition) {
  const uint64_t fingerprint = StoredFingerprint(definition);
  std::vector<std::vector<RestoredPart>> offers;
  for (const v1::Surveyed& answer : answers) {
    std::vector<RestoredPart>& offer = offers.emplace_back();
    for (const v1::Surveyed::File& file : answer.files()) {
      const auto position = static_cast<int>(file.holding());
      if (file.number() != version.number() ||
          file.digest() != version.digest() ||
          file.definition() != fingerprint || position < 0 ||
          position >= answer.holdings_size()) {
        continue;
      }
      auto holding = FromProto(answer.holdings(position), definition.manifest);
      if (!holding.ok()) continue;
      std::vector<Digest> unread(holding->extents.size());
      offer.push_back({*std::move(holding), std::move(unread), file.origin()});
    }
  }
  return offers;
}

// A sidecar reads one part of a version: its own, or else one that is left.
bool AddUp(std::vector<std::vector<RestoredPart>> offers,
           const Manifest& manifest) {
  std::ranges::sort(offers, {}, [](const auto& one) { return one.size(); });
  std::vector<const RestoredPart*> taken;
  for (const std::vector<RestoredPart>& offer : offers) {
    const auto left = std::ranges::find_if(offer, [&](const RestoredPart& one) {
      return std::ranges::none_of(taken, [&](const RestoredPart* other) {
        return other->origin == one.origin && other->holding == one.holding;
      });
    });
    if (left != offer.end()) taken.push_back(&*left);
  }
  return Assemble(manifest, "", taken).ok();
}

std::set<uint64_t> WholeVersions(const std::vector<v1::Surveyed>& answers,
                                 Ledger& ledger, const RunRecord& run) {
  std::set<uint64_t> numbers;
  for (const v1::Surveyed& answer : answers) {
    for (const auto& file : answer.files()) numbers.insert(file.number());
  }
  std::erase_if(numbers, [&](uint64_t number) {
    if (number > run.current.number()) return true;
    const auto version = ledger.ReadVersion(run.name, number);
    const Definition& definition = *run.DefinitionOf(number);
    return !version.ok() || !AddUp(PartsOnOffer(answers, *version, definition),
                                   definition.manifest);
  });
  return numbers;
}

}  // namespace

DiskSurvey SurveyDisks(Cluster& cluster, Ledger& ledger, const RunRecord& run,
                       const Pinning& pinning) {
  v1::ConnectMemberResponse order;
  v1::Survey& question = *order.mutable_survey();
  question.set_id(cluster.NextNumber());
  question.mutable_label()->set_ledger_id(ledger.id());
  question.mutable_label()->set_run(run.name);
  question.mutable_label()->set_incarnation(run.incarnation);
  const auto mailbox = cluster.Expect(question.id());
  std::map<std::string, std::string> awaited;  // Quoted names, by id.
  const auto ask = [&](const v1::Holder& member, uint64_t draft) {
    question.set_pinning(draft);
    if (awaited.emplace(member.id(), Quoted(member.name())).second)
      cluster.Post(member.id(), order);
  };
  for (const v1::Holder& holder : pinning.holders) ask(holder, pinning.draft);
  for (const auto& [id, member] : cluster.KeepingMembers())
    ask(member.holder, 0);

  DiskSurvey survey;
  std::vector<v1::Surveyed> answers;
  const Clock::time_point deadline = After(kSurveySeconds);
  while (!awaited.empty()) {
    auto next = mailbox->Pop(deadline).value_or(std::nullopt);
    if (!next) break;
    auto& [id, answer] = *next;
    if (answer.has_cannot_pin()) {
      survey.room.Update(WithContext("sidecar " + awaited[id],
                                     FromProto(answer.cannot_pin())));
    }
    awaited.erase(id);
    answers.push_back(std::move(answer));
  }
  for (const v1::Holder& holder : pinning.holders) {
    if (!awaited.contains(holder.id())) continue;
    survey.room.Update(TimedOut("waited {} s for sidecar {}", kSurveySeconds,
                                Quoted(holder.name())));
  }
  for (const auto& [id, name] : awaited) survey.silent.push_back(name);
  survey.whole = WholeVersions(answers, ledger, run);
  return survey;
}

}  // namespace unstick
