#include "bridge/stats/sync_alarms.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

using Ranks = std::vector<const v1::SubscriberStatus*>;

// A fast trainer is many versions ahead of anyone for a moment.
constexpr double kCatchUpSeconds = 3;

constexpr char kLagFlags[] =
    "If that much lag is meant, raise --alarm-lag-versions or "
    "--alarm-lag-seconds.";

struct Words {
  std::string seen;
  std::string cause;
  std::string fix;
};

// "Subscriber 'a'", or "Subscriber 'a' (ranks 0, 2 of 4)".
std::string Who(const Ranks& ranks) {
  const v1::SubscriberStatus& first = *ranks.front();
  std::string who = first.name().empty() ? "An unnamed subscriber"
                                         : "Subscriber " + Quoted(first.name());
  if (first.world_size() <= 1) return who;
  std::vector<std::string> numbers;
  for (const auto* one : ranks) numbers.push_back(std::to_string(one->rank()));
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  return fmt::format("{} ({} {} of {})", who,
                     numbers.size() == 1 ? "rank" : "ranks", JoinSome(numbers),
                     first.world_size());
}

std::string Behind(const std::string& who, const v1::Lag& lag) {
  return fmt::format(
      "{} is {} ({}) behind version {}, and has not caught up for {}.", who,
      Counted(lag.versions(), "version"), Counted(lag.steps(), "step"),
      lag.wanted(), FormatSeconds(lag.seconds()));
}

template <typename Test>
Ranks Those(const Ranks& ranks, const Test& test) {
  Ranks some;
  for (const auto* one : ranks) {
    if (test(*one)) some.push_back(one);
  }
  return some;
}

class SyncJudge {
 public:
  SyncJudge(const v1::RunStatus& run, const google::protobuf::Timestamp& now,
            const AlarmLimits& limits, v1::GetAlarmsResponse& response)
      : run_(run), now_(now), limits_(limits), response_(response) {}

  void Publishers() {
    if (run_.disagreement().empty()) return;
    Add(kAlarm, v1::ALARM_KIND_REPLICAS_DISAGREE, "",
        {fmt::format("No version has been committed since {}.",
                     run_.disagreement()),
         "Ranks that should hold the same masters have drifted apart: their "
         "gradients are not all reduced, they began from different weights, or "
         "a rank gives a shard of a tensor as the whole.",
         "Give every rank the same start, reduce that tensor's gradient over "
         "all its replicas, and check the shards' offsets. Then resume all "
         "ranks from one checkpoint."});
  }

  void Refusals() {
    if (run_.refusals() == 0 || !run_.disagreement().empty()) return;
    const bool goes_on =
        run_.refusals() >= limits_.versions && !run_.launches().empty();
    Add(goes_on ? kAlarm : kNote, v1::ALARM_KIND_STEPS_REFUSED, "",
        {fmt::format("The trainer's last {} not committed: {}.",
                     run_.refusals() == 1
                         ? "step was"
                         : fmt::format("{} steps were", run_.refusals()),
                     run_.last_refusal()),
         "A step is refused whole, so the engines keep the version before it "
         "while the trainer goes on.",
         "Mend what the refusal names, and publish again."});
  }

  // Weights that are on disk come back as soon as they are asked for.
  void MissingWeights() {
    if (!run_.has_current() || run_.current().weights_held()) return;
    bool wanted = false;
    bool failed = false;
    const auto add = [&](const auto& one) {
      wanted |= one.lag().versions() > 0;
      failed |= absl::StrContains(one.error(), " are gone");
    };
    for (const auto& one : run_.subscribers()) {
      if (one.connected() && one.name() != kTrainerSubscriber) add(one);
    }
    for (const auto& one : run_.engines()) add(one);
    if (!wanted && !failed) return;
    Add(failed ? kAlarm : kNote, v1::ALARM_KIND_WEIGHTS_MISSING, "",
        {fmt::format("An engine or subscriber {} version {}, whose weights "
                     "are not in memory.",
                     failed ? "has failed to load" : "lacks",
                     run_.current().number()),
         "A sidecar that held them has restarted, or has made room for another "
         "run.",
         "Publish a step. `unstick versions` says whether they can be read "
         "from disk, where --weights-dir keeps them over a restart."});
  }

  void Takeover() {
    const v1::Takeover& takeover = run_.takeover();
    const double age = SecondsBetween(takeover.time(), now_);
    const bool both = takeover.first_job_connected();
    if (!run_.has_takeover() || (!both && age > limits_.forget_seconds)) return;
    Add(both ? kAlarm : kNote, v1::ALARM_KIND_RUN_TAKEN_OVER, "",
        {fmt::format("A second job took this run {} ago, with version {}, from "
                     "one that {}.",
                     FormatSeconds(age), takeover.version(),
                     both ? "is still connected" : "has since ended"),
         "Two jobs use the same run name. The first can publish no more, and "
         "its engines load the second one's weights.",
         "Stop the first job, and distrust its rollouts from that version on. "
         "To run both, give each its own `run`."});
  }

  void Engine(const v1::EngineStatus& engine) {
    const std::string& name = engine.spec().name();
    const std::string who = "Engine " + Quoted(name);
    const bool wrong = WrongEngine(engine, who);
    QuantizesForItself(engine, who);
    const bool updating = engine.state() == v1::ENGINE_STATE_UPDATING;
    // It is not looked at during an update, whose calls have deadlines.
    if (engine.has_last_seen() && !updating &&
        Age(engine) > limits_.silent_seconds &&
        Age(engine) <= limits_.forget_seconds) {
      Add(kAlarm, v1::ALARM_KIND_SUBSCRIBER_SILENT, name,
          {fmt::format("{} has not answered for {}.", who,
                       FormatSeconds(Age(engine))),
           "Its server has stopped, hangs, or cannot be reached from the "
           "coordinator.",
           "Read its log and start it again: it is then reloaded. If it is "
           "gone for good, run `unstick engines remove`."});
      return;
    }
    if (wrong || engine.state() == v1::ENGINE_STATE_ASLEEP) return;
    MayRoundAgain(engine, who);
    const bool on_its_way =
        !engine.has_last_seen() || (updating && engine.error().empty());
    const v1::Lag owed = OwedBy(engine);
    if (!IsLate(owed) && (on_its_way || !IsFarBehind(owed, kCatchUpSeconds))) {
      return;
    }
    Add(kAlarm, v1::ALARM_KIND_SUBSCRIBER_LAGGING, name,
        {Behind(who, engine.lag()),
         engine.error().empty()
             ? "Its update waits for running requests or for its turn, or it "
               "loads more slowly than the trainer publishes."
             : fmt::format("It cannot be updated: {}.", engine.error()),
         engine.error().empty()
             ? fmt::format("Try `--in-flight abort`, or hold the trainer back "
                           "with `max_ahead`. {}",
                           kLagFlags)
             : "Read its log and mend that fault: the update is retried until "
               "it succeeds."});
  }

  void Subscriber(const Ranks& all) {
    const Ranks ranks = Those(all, [&](const auto& one) {
      return one.connected() || Age(one) <= limits_.forget_seconds;
    });
    const bool wrong = WrongSubscriber(ranks);
    // Either of those explains a lag, and the other ranks wait for that one.
    if (!SilentSubscriber(ranks) && !wrong) LaggingSubscriber(ranks);
  }

 private:
  enum Level : uint8_t { kNote, kAlarm };

  void Add(Level level, v1::AlarmKind kind, const std::string& subject,
           const Words& words) {
    v1::Alarm& alarm =
        level == kAlarm ? *response_.add_alarms() : *response_.add_notes();
    alarm.set_kind(kind);
    alarm.set_run(run_.name());
    alarm.set_subject(subject);
    alarm.set_seen(Printable(words.seen));
    alarm.set_cause(Printable(words.cause));
    alarm.set_fix(words.fix);
  }

  template <typename Status>
  double Age(const Status& status) const {
    return SecondsBetween(status.last_seen(), now_);
  }

  // A healthy engine is not late while it is kept back to serve its share.
  v1::Lag OwedBy(const v1::EngineStatus& engine) const {
    v1::Lag lag = engine.lag();
    if (engine.has_spaced_until() && engine.error().empty()) {
      lag.set_seconds(
          std::min(lag.seconds(), SecondsBetween(engine.spaced_until(), now_)));
    }
    return lag;
  }

  // Nobody is to blame for not loading weights that are gone.
  bool IsLate(const v1::Lag& lag) const {
    return run_.current().weights_held() && lag.versions() > 0 &&
           lag.seconds() > limits_.lag_seconds;
  }
  bool IsFarBehind(const v1::Lag& lag, double patience) const {
    return run_.current().weights_held() &&
           lag.versions() > limits_.lag_versions && lag.seconds() > patience;
  }

  bool WrongEngine(const v1::EngineStatus& engine, const std::string& who) {
    const bool now = !engine.wrong_weights().empty();
    if (!now && !engine.last_fault_is_wrong_weights()) {
      return false;
    }
    Add(now ? kAlarm : kNote, v1::ALARM_KIND_WRONG_WEIGHTS,
        engine.spec().name(),
        {now ? fmt::format("{} cannot serve: {}.", who, engine.wrong_weights())
             : fmt::format("{} has been reloaded. Earlier, {}.", who,
                           engine.last_fault()),
         "Its loader changes or passes over that tensor, something else writes "
         "to its weights, or its memory is faulty.",
         "Distrust the rollouts from just before. Stop any other weight sync "
         "into it, check its --rename rules, and if the tensor differs each "
         "time, test its GPU."});
    return now;
  }

  void QuantizesForItself(const v1::EngineStatus& engine,
                          const std::string& who) {
    if (engine.quantizes().empty()) return;
    Add(kNote, v1::ALARM_KIND_ENGINE_QUANTIZES, engine.spec().name(),
        {fmt::format("{} quantizes the served weights for itself ({}).", who,
                     engine.quantizes()),
         "It rounds to nearest, and an fp8 step is 16 times a bf16 step. So it "
         "computes with other weights than the trainer, by about 3% each. If "
         "the masters began as an fp8 checkpoint, it also stays as it was "
         "while they learn, which the run's figures cannot show.",
         "Serve the run in the format fp8, and start the engine from a folder "
         "that `unstick round --format fp8` wrote. `unstick doctor CHECKPOINT "
         "--lr RATE` says how much it loses now."});
  }

  void MayRoundAgain(const v1::EngineStatus& engine, const std::string& who) {
    if (run_.current().mode() != v1::MODE_FP16 || engine.serving() == 0 ||
        engine.tensors_read_back() > 0) {
      return;
    }
    Add(kNote, v1::ALARM_KIND_WRONG_WEIGHTS, engine.spec().name(),
        {who + " was given fp16 weights, and none has been read back.",
         "An engine that runs in bf16 rounds them again, and they stick.",
         "Make sure that it was started with `--dtype float16`."});
  }

  bool WrongSubscriber(const Ranks& ranks) {
    const Ranks wrong = Those(
        ranks, [](const auto& one) { return !one.wrong_weights().empty(); });
    if (wrong.empty()) return false;
    const Ranks present = Those(wrong, [](auto& one) { return !one.left(); });
    const Ranks& named = present.empty() ? wrong : present;
    Add(present.empty() ? kNote : kAlarm, v1::ALARM_KIND_WRONG_WEIGHTS,
        named[0]->name(),
        {fmt::format("{} {} {}{}.", Who(named),
                     present.empty() ? "left with" : "has", kWrongWeights,
                     named[0]->wrong_weights()),
         "Something wrote to that tensor during the load, it shares memory "
         "with another, or the memory is faulty.",
         "Do not compute with these weights. Keep other threads and GPU "
         "streams off the tensors during a load, and load again."});
    return true;
  }

  bool SilentSubscriber(const Ranks& ranks) {
    const auto is_missed = [](const auto& one) {
      return one.heartbeats() && !one.left();
    };
    Ranks silent = Those(ranks, [&](const auto& one) {
      return is_missed(one) && Age(one) > limits_.silent_seconds;
    });
    const Level level = silent.empty() ? kNote : kAlarm;
    if (silent.empty()) {  // One that has just vanished may be restarting.
      silent = Those(ranks, [&](const auto& one) {
        return is_missed(one) && !one.connected();
      });
    }
    if (silent.empty()) return false;
    const v1::SubscriberStatus& first = *silent[0];
    const std::string age = FormatSeconds(Age(first));
    Add(level, v1::ALARM_KIND_SUBSCRIBER_SILENT, first.name(),
        first.connected()
            ? Words{fmt::format("{} is connected, but has sent no heartbeat "
                                "for {}.",
                                Who(silent), age),
                    "Its process is stopped, or stuck in a call that blocks "
                    "all its threads, or its host is cut off.",
                    "Look at the process, with `py-spy dump` for one, and let "
                    "it go on or restart it."}
            : Words{
                  fmt::format("{} vanished without closing, and was last "
                              "heard from {} ago.",
                              Who(silent), age),
                  "Its process was killed or crashed, perhaps for lack of "
                  "memory, or it has lost its sidecar.",
                  fmt::format("Read its log, and start it again under the same "
                              "name. Otherwise it is forgotten after {}.",
                              FormatSeconds(limits_.forget_seconds))});
    return level == kAlarm;
  }

  void LaggingSubscriber(const Ranks& ranks) {
    const auto is_far_behind = [&](const v1::SubscriberStatus& one) {
      if (!one.error().empty()) return IsFarBehind(one.lag(), kCatchUpSeconds);
      // One that holds nothing is starting up, or is between two parts.
      return one.loading() == 0 &&
             IsFarBehind(one.lag(), one.held() > 0 ? kCatchUpSeconds
                                                   : limits_.silent_seconds);
    };
    const Ranks behind = Those(ranks, [&](const v1::SubscriberStatus& one) {
      // `unstick pull` has no name, and may write one version for hours.
      const bool pulling = one.name().empty() && one.loading() > 0;
      return one.connected() && !one.left() && !one.waiting() && !pulling &&
             one.name() != kTrainerSubscriber &&
             (IsLate(one.lag()) || is_far_behind(one));
    });
    if (behind.empty()) return;
    const v1::SubscriberStatus& worst = **std::max_element(
        behind.begin(), behind.end(), [](const auto* a, const auto* b) {
          return a->lag().versions() < b->lag().versions();
        });
    Words words = {
        Behind(Who(behind), worst.lag()),
        "It is alive but does not ask for new versions, or asks less often "
        "than the trainer publishes, so its rollouts are stale.",
        fmt::format("Have it call `load_into` before each batch, or close it "
                    "if it is done. `max_ahead` holds the trainer back. {}",
                    kLagFlags)};
    if (!worst.error().empty()) {
      words.cause = fmt::format("Its last load failed: {}.", worst.error());
      words.fix = "Mend that fault, and have it load again.";
    } else if (worst.loading() > 0) {
      words.cause =
          fmt::format("Its load of version {} does not end.", worst.loading());
      words.fix =
          "Look at the process and its GPU, and restart it if it hangs.";
    }
    // Often nobody needs the last version of a job that has ended.
    const bool ended = run_.launches().empty() && worst.error().empty() &&
                       worst.lag().versions() <= limits_.lag_versions;
    Add(ended ? kNote : kAlarm, v1::ALARM_KIND_SUBSCRIBER_LAGGING, worst.name(),
        words);
  }

  const v1::RunStatus& run_;
  const google::protobuf::Timestamp& now_;
  const AlarmLimits& limits_;
  v1::GetAlarmsResponse& response_;
};

}  // namespace

void AddSyncAlarms(const v1::RunStatus& run,
                   const google::protobuf::Timestamp& now,
                   const AlarmLimits& limits, v1::GetAlarmsResponse& response) {
  SyncJudge judge(run, now, limits, response);
  judge.Publishers();
  judge.Refusals();
  judge.MissingWeights();
  judge.Takeover();
  std::map<std::string, Ranks> subscribers;
  for (const v1::SubscriberStatus& one : run.subscribers()) {
    subscribers[one.name()].push_back(&one);
  }
  for (const v1::EngineStatus& engine : run.engines()) {
    judge.Engine(engine);
    subscribers.erase(engine.spec().name());  // Its workers.
  }
  for (const auto& [name, ranks] : subscribers) judge.Subscriber(ranks);
}

}  // namespace unstick
