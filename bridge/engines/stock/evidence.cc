#include "bridge/engines/stock/evidence.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/text.h"

namespace unstick {
namespace {

// Such as "'a.gate_proj.weight' or 'a.up_proj.weight' (in
// 'a.gate_up_proj.weight' on tp1)".
std::string Culprits(const std::string& name, const Worker& worker,
                     const Assignment& assignment, const Manifest& manifest) {
  std::vector<std::string> tensors;
  for (size_t source : assignment.parameters.at(name).sources) {
    tensors.push_back(Quoted(manifest.tensors()[source].name));
  }
  std::string place =
      fmt::format("{} on {}", Quoted(name), Printable(worker.label));
  if (tensors.empty()) return place;
  return fmt::format("{} (in {})", absl::StrJoin(tensors, " or "), place);
}

// Engines default to bf16, which also hides small changes of fp16 weights.
const char* DtypeHint(const Manifest& manifest) {
  const bool fp16 = std::ranges::count(manifest.tensors(), Dtype::kFloat16,
                                       &Tensor::served_dtype) > 0;
  return fp16 ? ". The run serves float16: check the engine's --dtype" : "";
}

// Whether the tensor has changed, and none of the places that it may be in.
bool IsStale(size_t position, const Evidence& evidence,
             const History& history) {
  const Tensor& tensor = evidence.manifest.tensors()[position];
  // The engine may narrow it, which can hide a small change.
  if (SizeOf(tensor.served_dtype()) > SizeOf(Dtype::kBfloat16)) return false;
  const auto earlier = history.digests.find(tensor.name);
  if (earlier == history.digests.end() ||
      earlier->second == evidence.digests[position]) {
    return false;
  }
  const std::vector<std::string>& homes =
      evidence.assignment.homes.at(position);
  return std::all_of(homes.begin(), homes.end(), [&](const std::string& home) {
    // So can quantizing.
    return !evidence.assignment.parameters.at(home).quantized &&
           history.readings.contains(home) &&
           history.readings.at(home) == evidence.readings.at(home);
  });
}

}  // namespace

absl::StatusOr<std::set<size_t>> Judge(const Evidence& evidence,
                                       History& history) {
  const auto& [manifest, digests, assignment, predictions, first, readings] =
      evidence;
  std::map<std::string, Worker> mismatches;
  std::set<std::string> matches;
  for (const auto& [name, parameter] : assignment.parameters) {
    if (!readings.contains(name)) {
      return Internal("its weight checker no longer lists {}", Quoted(name));
    }
    if (parameter.sources.empty()) continue;
    for (const auto& [worker, checksum] : readings.at(name)) {
      const auto predicted = predictions.find({name, worker.tensor_rank});
      if (predicted == predictions.end()) break;
      if (predicted->second.contains(checksum)) {
        history.predictable.insert(parameter.kind);
        matches.insert(name);
      } else {
        mismatches.emplace(name, worker);
      }
    }
  }

  std::vector<std::string> wrong;
  for (const auto& [name, worker] : mismatches) {
    matches.erase(name);
    if (history.predictable.contains(assignment.parameters.at(name).kind)) {
      wrong.push_back(Culprits(name, worker, assignment, manifest));
    }
  }
  if (!wrong.empty()) {
    return WrongBits("its checksums show wrong bits for {}{}",
                     JoinSome(wrong, "; "), DtypeHint(manifest));
  }

  std::set<size_t> read_back;
  for (const auto& [position, homes] : assignment.homes) {
    if (homes.empty()) continue;
    if (std::all_of(homes.begin(), homes.end(), [&](const std::string& home) {
          return matches.contains(home);
        })) {
      read_back.insert(position);
    } else if (IsStale(position, evidence, history)) {
      wrong.push_back(Quoted(manifest.tensors()[position].name));
    }
  }
  if (!wrong.empty()) {
    return WrongBits("its checksums stayed as they were, although {} changed{}",
                     JoinSome(wrong), DtypeHint(manifest));
  }

  // With no earlier load to go by, one that changes nothing is credible only if
  // the engine had this version already. Norms often stay as they are anyway.
  const auto is_matrix = [&](size_t position) {
    return evidence.manifest.tensors()[position].shape.size() > 1;
  };
  if (history.readings.empty() && readings == first && !mismatches.empty() &&
      std::none_of(read_back.begin(), read_back.end(), is_matrix)) {
    const auto& [name, worker] = *mismatches.begin();
    return WrongBits(
        "the load changed none of its checksums, and no matrix has the right "
        "one, such as {}: "
        "it loaded nothing, or holds another dtype than the run serves",
        Culprits(name, worker, assignment, manifest));
  }

  history.readings = readings;
  history.digests.clear();
  for (const auto& [position, homes] : assignment.homes) {
    history.digests.emplace(manifest.tensors()[position].name,
                            digests[position]);
  }
  return read_back;
}

absl::Status Audit(const Readings& now, const Readings& loaded,
                   const Assignment& assignment, const Manifest& manifest) {
  // Buffers may change as the engine serves.
  std::set<std::string> weights;
  for (const auto& [position, homes] : assignment.homes) {
    weights.insert(homes.begin(), homes.end());
  }
  std::vector<std::string> wrong;
  for (const auto& [name, reading] : now) {
    if (!loaded.contains(name) || !assignment.parameters.contains(name) ||
        !(weights.contains(name) || assignment.parameters.at(name).quantized)) {
      continue;
    }
    for (const auto& [worker, checksum] : loaded.at(name)) {
      if (reading.contains(worker) && reading.at(worker) != checksum) {
        wrong.push_back(Culprits(name, worker, assignment, manifest));
        break;
      }
    }
  }
  if (wrong.empty()) return absl::OkStatus();
  return WrongBits("its checksums have changed since the load for {}",
                   JoinSome(wrong, "; "));
}

}  // namespace unstick
