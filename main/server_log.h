// A service's log on standard error. It has a thread of its own, so that a pipe
// that nobody reads stops nothing. What does not fit meanwhile is counted.
#ifndef UNSTICK_MAIN_SERVER_LOG_H_
#define UNSTICK_MAIN_SERVER_LOG_H_

#include <string>

namespace unstick {

// Makes it spdlog's default.
void StartServerLog();
// Adds `last_words` as they are, and waits a moment for all to be written.
void FinishServerLog(std::string last_words);

}  // namespace unstick

#endif  // UNSTICK_MAIN_SERVER_LOG_H_
