// Keeps the API keys that came from files out of the ledger.
#ifndef UNSTICK_BRIDGE_ENGINES_API_KEYS_H_
#define UNSTICK_BRIDGE_ENGINES_API_KEYS_H_

#include <string>

#include "bridge/coordinator/ledger.h"

namespace unstick {

// Writes the engine with the path of its key's file in place of the key. If
// that was a pipe or on another host, it is the path of a private copy.
absl::Status StoreEngine(Ledger& ledger, v1::EngineSpec spec);
absl::Status EraseEngine(Ledger& ledger, const std::string& name);

// For one that was stored. Without its file, the engine has no key.
absl::Status ReadApiKey(v1::EngineSpec& spec);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_API_KEYS_H_
