#include "model/schedule.h"

#include <deque>
#include <set>
#include <tuple>

#include "model/load_plan.h"
#include "tests/model/job.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

using Elements = std::set<uint32_t>;

Elements ElementsOf(const Values& buffer) {
  Elements elements(buffer.begin(), buffer.end());
  elements.erase(0);
  return elements;
}

// Sidecars on random hosts. The first ones hold the job's shards.
class Fleet {
 public:
  explicit Fleet(uint64_t seed) : random_(seed), job_(AnyJob(random_)) {
    const uint64_t hosts = random_.Between(1, 12);
    for (size_t& host : host_of_) host = random_.Between(0, hosts - 1);
    for (Holding& slices : kinds_) slices = job_.AnySlices(random_);
    for (size_t i = 0; i < job_.holdings.size(); ++i) {
      sources_.push_back({{i, host_of_[i]}, &job_.holdings[i]});
    }
  }

  // To new receivers, which are fellows from then on.
  void Deliver() {
    std::vector<const Holding*> wanted(random_.Between(1, 6));
    receivers_.clear();
    for (const Holding*& slices : wanted) {
      slices = &kinds_[random_.Between(0, std::size(kinds_) - 1)];
      Subscribe(random_.Between(0, std::size(host_of_) - 1), *slices);
    }
    for (Source& source : sources_) source.avoided = random_.OneIn(4);
    const auto schedule = PlanSchedule(job_.manifest(), sources_, receivers_,
                                       64 * random_.Between(1, 12));
    ASSERT_OK(schedule);
    ASSERT_NO_FATAL_FAILURE(CheckLinks(*schedule));
    ASSERT_NO_FATAL_FAILURE(Follow(*schedule));
    for (size_t i = 0; i < receivers_.size(); ++i) {
      const Holding& copy = kept_.emplace_back(CopyOf(*schedule, i));
      ASSERT_NO_FATAL_FAILURE(CheckCopy(i, copy, *wanted[i]));
      EXPECT_EQ(schedule->whole[i],
                ElementsOf(copies_[i]) == ElementsIn(*receivers_[i].slices));
      sources_.push_back({receivers_[i].site, &copy});
    }
  }

  // Of bundles, to show that the checks had something to check.
  int relayed = 0;
  int from_fellows = 0;
  int from_avoided = 0;
  int mapped = 0;

 private:
  Elements ElementsIn(const Holding& holding) const {
    return ElementsOf(job_.BufferOf(holding));
  }
  const Holding& OwnOf(size_t sidecar) const {
    return sidecar < job_.holdings.size() ? job_.holdings[sidecar] : nothing_;
  }
  size_t HostOf(const Bundle::Stop& stop) const {
    return receivers_[stop.receiver].site.host;
  }

  void Subscribe(size_t sidecar, const Holding& wanted) {
    const Holding& slices = kept_.emplace_back(
        SlicesToReceive(job_.manifest(), OwnOf(sidecar), WantsOf(wanted)));
    receivers_.push_back({{sidecar, host_of_[sidecar], kept_.size()},
                          &*std::ranges::find(kept_, slices)});
  }

  void CheckLinks(const Schedule& schedule) {
    std::vector<Elements> held;
    std::map<size_t, Elements> on_host;
    for (const Source& source : sources_) {
      held.push_back(ElementsIn(*source.holding));
      on_host[source.site.host].merge(Elements(held.back()));
    }
    // Trainers are all alike, and of fellows the first is best.
    const auto cost = [&](size_t i) {
      const bool trains = sources_[i].site.subscription == 0;
      return std::tuple(sources_[i].avoided, trains, trains ? 0 : i);
    };
    Elements sent;
    for (const Bundle& bundle : schedule.bundles) {
      const Source& source = sources_[bundle.source];
      for (const Bundle::Stop& stop : bundle.mapped) {
        ASSERT_EQ(HostOf(stop), stop.lender
                                    ? HostOf(bundle.chain.at(*stop.lender))
                                    : source.site.host);
      }
      mapped += !bundle.mapped.empty();
      if (bundle.chain.empty()) continue;
      relayed += bundle.chain.size() > 1;
      from_fellows += source.site.subscription != 0;
      from_avoided += source.avoided;
      for (const uint32_t element : ElementsIn(bundle.cells)) {
        ASSERT_TRUE(sent.insert(element).second);
        for (const Bundle::Stop& stop : bundle.chain) {
          ASSERT_TRUE(on_host[HostOf(stop)].insert(element).second);
        }
        for (size_t i = 0; i < held.size(); ++i) {
          ASSERT_FALSE(held[i].contains(element) &&
                       cost(i) < cost(bundle.source));
        }
      }
    }
  }

  // Packs each piece at its source, and takes it along its path.
  void Follow(const Schedule& schedule) {
    copies_.clear();
    for (const uint64_t size : schedule.sizes) copies_.emplace_back(size / 4);
    const auto land = [&](const Bundle::Stop& stop, const Values& packed) {
      Apply({.length = packed.size(), .slice_offset = stop.offset / 4}, packed,
            copies_[stop.receiver]);
    };
    for (const Bundle& bundle : schedule.bundles) {
      const Holding& holding = *sources_[bundle.source].holding;
      const Values stored = job_.BufferOf(holding);
      const auto moves = RouteCells(job_.manifest(), holding, bundle.cells);
      ASSERT_OK(moves);
      for (const Move& move : *moves) {
        ASSERT_EQ(bundle.origins.at(move.piece.slice),
                  &holding.extents[move.extent]);
      }
      const uint64_t size = bundle.piece_size;
      const uint64_t pieces = CeilDiv(bundle.cells.size, size);
      if (!bundle.chain.empty()) {
        ASSERT_LE(pieces, schedule.steps);
      }
      for (uint64_t piece = 0; piece < pieces; ++piece) {
        Values packed(bundle.cells.size / 4);
        for (const Move& move : MovesInto(*moves, {piece * size, size})) {
          Pack(move, stored, packed);
        }
        for (const Path& path : PathsOf(bundle)) {
          if (piece % path.every != path.first) continue;
          for (const size_t stop : path.stops) land(bundle.chain[stop], packed);
        }
        for (const Bundle::Stop& stop : bundle.mapped) land(stop, packed);
      }
    }
  }

  void CheckCopy(size_t receiver, const Holding& copy, const Holding& slices) {
    const Values& arrived = copies_[receiver];
    ASSERT_EQ(arrived, job_.BufferOf(copy));
    const Holding& own = OwnOf(receivers_[receiver].site.sidecar);
    const std::vector<Want> wants = WantsOf(slices);
    Loaded loaded(job_, wants);
    Elements lacking;
    for (const Values& slice : loaded.expected) {
      lacking.merge(ElementsOf(slice));
    }
    for (const uint32_t element : ElementsIn(own)) lacking.erase(element);
    ASSERT_EQ(ElementsOf(arrived), lacking);
    ASSERT_EQ(arrived.size() - std::ranges::count(arrived, 0), lacking.size());

    const auto plan = PlanLoad(job_.manifest(), own, copy, wants);
    ASSERT_OK(plan);
    ASSERT_TRUE(plan->staged.empty());
    loaded.Take(plan->from_own, job_.BufferOf(own));
    loaded.Take(plan->from_copy, arrived);
    ASSERT_EQ(loaded.slices, loaded.expected);
  }

  Random random_;
  const Job job_;
  const Holding nothing_;
  size_t host_of_[14] = {};
  Holding kinds_[3];  // Of subscribers.
  std::deque<Holding> kept_;
  std::vector<Source> sources_;
  std::vector<Receiver> receivers_;
  std::vector<Values> copies_;
};

TEST(Schedule, AnySlicesArriveExactlyAndOnceFromTheBestSource) {
  int relayed = 0;
  int from_fellows = 0;
  int from_avoided = 0;
  int mapped = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Fleet fleet(seed);
    for (int round = 0; round < 3; ++round) {
      ASSERT_NO_FATAL_FAILURE(fleet.Deliver());
    }
    relayed += fleet.relayed;
    from_fellows += fleet.from_fellows;
    from_avoided += fleet.from_avoided;
    mapped += fleet.mapped;
  }
  EXPECT_GT(std::min({relayed, from_fellows, from_avoided, mapped}), 100);
}

TEST(Schedule, ReplicasShareTheSendingAndAHostsSidecarsTheReceiving) {
  std::vector<Tensor> tensors;
  std::vector<Extent> extents;
  for (size_t i = 0; i < 8; ++i) {
    tensors.push_back({std::to_string(i), {1024}});
    extents.push_back({i, WholeTensor({1024})});
  }
  const Manifest manifest(tensors);
  const Holding all = LayOut(manifest, extents);
  std::vector<Source> sources;
  std::vector<Receiver> receivers;
  for (size_t i = 0; i < 4; ++i) {
    sources.push_back({{i, i}, &all});
    receivers.push_back({{4 + i, 4, 1}, &all});
  }
  const auto schedule = PlanSchedule(manifest, sources, receivers, 1 << 20);
  ASSERT_OK(schedule);
  Values sent(4);
  Values received(4);
  for (const Bundle& bundle : schedule->bundles) {
    sent[bundle.source] += bundle.cells.size;
    received[bundle.chain.at(0).receiver] += bundle.cells.size;
  }
  EXPECT_EQ(sent, Values(4, all.size / 4));
  EXPECT_EQ(received, sent);
}

TEST(Schedule, APartThatNobodyHasIsNamedOnlyIfItIsWanted) {
  const Manifest manifest({{"w", {8}}});
  const Holding half = LayOut(manifest, {{0, FlatRange{0, 4}, 0}});
  const Holding more = LayOut(manifest, {{0, FlatRange{0, 5}, 0}});
  const auto plan = [&](const Holding& slices) {
    const Source source = {{0, 0}, &half};
    const Receiver receiver = {{1, 1, 1}, &slices};
    return PlanSchedule(manifest, {&source, 1}, {&receiver, 1}, 64).status();
  };
  ASSERT_OK(plan(half));
  EXPECT_TRUE(absl::IsNotFound(plan(more)));
  EXPECT_TRUE(FailsWith(plan(more), "no sidecar has all of tensor 'w'"));
}

}  // namespace
}  // namespace unstick::testing
