#include "bridge/relay/traffic.h"

#include <deque>
#include <tuple>

#include "bridge/relay/duties.h"
#include "bridge/rounds/compiled_schedule.h"
#include "model/load_plan.h"
#include "proto/convert_cluster.h"
#include "tests/model/job.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

// One sidecar's view of a round.
struct RoundPart {
  const Duties* duties;
  const std::vector<std::string>* peers;
  std::vector<std::vector<bool>> sent = {};
  std::vector<Parcel> parcels = {};
  std::vector<HandoverQueue> queues = {};
  std::vector<bool> arrived = {};  // For each parcel.
};

// Runs a round on the strictest links: a queue has one group under way, and a
// transfer ends only once both ends have begun it. Nothing but their order
// pairs the transfers of two sidecars.
class SimulatedRound {
 public:
  SimulatedRound(const CompiledSchedule& compiled,
                 const std::map<std::string, Duties>& duties,
                 const std::string& unchanged, bool in_lockstep)
      : unchanged_(unchanged), in_lockstep_(in_lockstep) {
    for (const auto& [id, own] : duties) {
      RoundPart& part = parts_[id] = {&own, &compiled.parts.at(id).peers};
      for (const Duty& duty : own.all) {
        part.sent.push_back(CellsToSend(duty, unchanged));
      }
      part.parcels = ParcelsOf(own.all, part.sent, own.steps);
      part.queues = QueuesOf(own.all, part.parcels, in_lockstep);
      part.arrived.resize(part.parcels.size());
      for (const HandoverQueue& groups : part.queues) {
        queues_.push_back({id, &part, &groups});
      }
    }
  }

  void Run() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (Queue& queue : queues_) moved |= Begin(queue);
      for (auto& [pair, way] : ways_) {
        while (!way.sends.empty() && !way.receives.empty()) {
          ASSERT_NO_FATAL_FAILURE(Carry(way.sends[0], way.receives[0]));
          way.sends.pop_front();
          way.receives.pop_front();
          moved = true;
        }
      }
    }
    for (const Queue& queue : queues_) {
      ASSERT_TRUE(queue.next == queue.groups->size() && queue.under_way == 0)
          << "deadlock at " << queue.id;
    }
    for (const auto& [id, part] : parts_) {
      for (size_t i = 0; i < part.sent.size(); ++i) {
        ASSERT_NO_FATAL_FAILURE(CheckArrivals(part, i));
      }
    }
  }

  int passed_on = 0;  // Parcels.
  int left_out = 0;   // Cells.

 private:
  struct Queue {
    std::string id;
    RoundPart* part;
    const HandoverQueue* groups;
    size_t next = 0;
    size_t under_way = 0;
  };
  struct End {
    const Parcel& parcel() const { return queue->part->parcels[number]; }
    const v1::Duty& duty() const {
      return queue->part->duties->all[parcel().duty].message;
    }
    const v1::Duty::Leg& leg() const { return duty().legs(parcel().leg); }
    bool at_hand() const {
      return !leg().has_from() || queue->part->arrived[number];
    }

    Queue* queue;
    size_t number;
  };
  struct Way {
    std::deque<End> sends;
    std::deque<End> receives;
  };

  bool Begin(Queue& queue) {
    if (queue.under_way > 0 || queue.next == queue.groups->size()) return false;
    const HandoverGroup& group = (*queue.groups)[queue.next];
    for (const auto& [parcel, send] : group) {
      if (!send || End{&queue, parcel}.at_hand()) continue;
      EXPECT_FALSE(in_lockstep_) << "there, nothing waits for a piece";
      return false;
    }
    for (const auto& [parcel, send] : group) {
      const End end = {&queue, parcel};
      const std::vector<std::string>& peers = *queue.part->peers;
      if (send) {
        ways_[{queue.id, peers.at(end.leg().to())}].sends.push_back(end);
      } else {
        ways_[{peers.at(end.leg().from()), queue.id}].receives.push_back(end);
      }
    }
    queue.under_way = group.size();
    ++queue.next;
    return true;
  }

  void Carry(const End& from, const End& to) {
    ASSERT_EQ(from.duty().bundle(), to.duty().bundle());
    ASSERT_EQ(from.leg().first(), to.leg().first());
    ASSERT_EQ(from.parcel().step + 1, to.parcel().step);
    ASSERT_EQ(from.parcel().start, to.parcel().start);
    ASSERT_TRUE(from.parcel().ranges == to.parcel().ranges);
    passed_on += from.leg().has_from();
    to.queue->part->arrived[to.number] = true;
    --from.queue->under_way;
    --to.queue->under_way;
  }

  // A cell comes once if it has changed, and otherwise as CellsToSend says.
  void CheckArrivals(const RoundPart& part, size_t number) {
    const Duty& duty = part.duties->all[number];
    if (duty.is_source() || duty.message.has_lender()) return;
    Values times(duty.cells.size / 4);
    std::map<int, int> awaiting_digests;  // By leg.
    for (size_t i = 0; i < part.parcels.size(); ++i) {
      const Parcel& parcel = part.parcels[i];
      if (parcel.duty != number) continue;
      ASSERT_TRUE(part.arrived[i]);
      awaiting_digests[parcel.leg] = !parcel.ranges.empty();
      for (const auto& [offset, size] : parcel.ranges) {
        // The source packs it into a slot of that size.
        ASSERT_LE(offset + size - parcel.start, duty.message.piece_size());
        for (uint64_t at = 0; at < size; at += 4) ++times.at((offset + at) / 4);
      }
    }
    for (const auto& [leg, awaits] : awaiting_digests) ASSERT_FALSE(awaits);
    for (size_t i = 0; i < duty.cells.extents.size(); ++i) {
      const Extent& cell = duty.cells.extents[i];
      const bool sent = part.sent[number][i];
      ASSERT_TRUE(sent || (unchanged_.at(0) >> cell.tensor & 1) != 0);
      left_out += !sent;
      ASSERT_TRUE(std::ranges::all_of(
          std::span(times).subspan(cell.offset / 4, ElementCount(cell.region)),
          [&](uint32_t count) { return count == (sent ? 1 : 0); }));
    }
  }

  const std::string unchanged_;
  const bool in_lockstep_;
  std::map<std::string, RoundPart> parts_;
  std::vector<Queue> queues_;
  std::map<std::pair<std::string, std::string>, Way> ways_;
};

// Without receivers. Members are named by number, and the first are holders.
ScheduleRequest AnyMembers(const Job& job, Random& random) {
  ScheduleRequest request = {std::make_shared<Placed>(Placed{
      std::make_shared<ShardPlan>(job.plan), {}, {}, {job.holdings, {}}})};
  const uint64_t hosts = random.Between(2, 12);
  const uint64_t bucket_size = 64 << random.Between(0, 5);
  for (size_t i = 0; i < 12; ++i) {
    const std::string id = std::to_string(i);
    request.members[id] = {id, std::to_string(random.Between(1, hosts)), "", "",
                           bucket_size};
    if (i < job.holdings.size()) request.sources.push_back({{id, 0}, 0, i});
  }
  return request;
}

TEST(Traffic, BothEndsAgreeOnEveryTransferAndNoRoundDeadlocks) {
  int passed_on = 0;
  int left_out = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Job job = AnyJob(random);
    ScheduleRequest request = AnyMembers(job, random);
    EarlierSchedules earlier;
    // By the number of the subscription, which no two members share here.
    std::map<uint64_t, std::shared_ptr<const Holding>> copies;
    uint64_t subscriptions = 0;
    // In the second, the receivers of the first are sources too.
    for (const uint64_t number : {1, 2}) {
      request.receivers.clear();
      for (int kind = 0; kind < 2; ++kind) {
        const auto slices =
            std::make_shared<const std::string>(Serialized(SlicesToReceive(
                job.manifest(), {}, WantsOf(job.AnySlices(random)))));
        for (uint64_t count = random.Between(1, 5); count > 0; --count) {
          request.receivers.push_back(
              {{std::to_string(random.Between(0, 11)), ++subscriptions},
               slices});
        }
      }
      auto result = Compile(request, earlier);
      ASSERT_OK(result);
      const CompiledSchedule& compiled =
          *(earlier[number] = *std::move(result));

      std::map<std::string, Duties> duties;
      for (const auto& [id, part] : compiled.parts) {
        const size_t member = std::stoul(id);
        auto own = Duties::Of(
            part.duties, job.plan.definition, [&](uint64_t subscription) {
              return subscription != 0 ? copies.at(subscription)
                                       : std::make_shared<const Holding>(
                                             job.holdings.at(member));
            });
        ASSERT_OK(own);
        copies.insert(own->copies.begin(), own->copies.end());
        duties[id] = *std::move(own);
      }
      for (size_t i = 0; i < request.receivers.size(); ++i) {
        const SubscriptionId& id = request.receivers[i].id;
        // Later schedules count on the sidecar laying it out like this.
        ASSERT_EQ(copies.contains(id.number) ? *copies[id.number] : Holding(),
                  CopyOf(compiled.schedule, i));
        request.sources.push_back({id, number, i});
      }

      const std::string some(1, static_cast<char>(random.Between(1, 7)));
      for (const std::string& unchanged : {std::string(), some}) {
        for (const bool in_lockstep : {false, true}) {
          SimulatedRound round(compiled, duties, unchanged, in_lockstep);
          ASSERT_NO_FATAL_FAILURE(round.Run());
          passed_on += round.passed_on;
          left_out += round.left_out;
        }
      }
    }
  }
  EXPECT_GT(passed_on, 1000);
  EXPECT_GT(left_out, 1000);
}

TEST(Traffic, OnlyAShortGapOfUnchangedCellsIsSent) {
  Duty duty;
  duty.message.set_piece_size(16 * 128);
  duty.cells.size = 8 * 64;
  for (size_t i = 0; i < 8; ++i) {
    duty.cells.extents.push_back({i, FlatRange{0, 16}, kWhole, 64 * i});
  }
  EXPECT_THAT(CellsToSend(duty, std::string(1, static_cast<char>(0b10110101))),
              ::testing::ElementsAre(0, 1, 1, 1, 0, 0, 1, 0));
}

}  // namespace
}  // namespace unstick::testing
