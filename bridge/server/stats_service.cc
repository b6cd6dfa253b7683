#include "bridge/server/stats_service.h"

#include "bridge/stats/api.h"
#include "unstick/v1/stats.grpc.pb.h"

namespace unstick {
namespace {

class Stats final : public v1::StatsService::Service {
 public:
  Stats(StatsApi& api, CallGuard& guard) : api_(api), guard_(guard) {}

  grpc::Status GetStats(grpc::ServerContext* context,
                        const v1::GetStatsRequest* request,
                        v1::GetStatsResponse* response) override {
    return guard_.Call(context, Right::kSeeStats,
                       [&] { return api_.GetStats(*request, *response); });
  }

  grpc::Status GetAlarms(grpc::ServerContext* context,
                         const v1::GetAlarmsRequest* request,
                         v1::GetAlarmsResponse* response) override {
    return guard_.Call(context, Right::kSeeStats,
                       [&] { return api_.GetAlarms(*request, *response); });
  }

  grpc::Status ReportMismatch(grpc::ServerContext* context,
                              const v1::ReportMismatchRequest* request,
                              v1::ReportMismatchResponse* response) override {
    return guard_.Call(context, Right::kPublish, [&] {
      return api_.ReportMismatch(*request, *response);
    });
  }

  grpc::Status ReportWait(grpc::ServerContext* context,
                          const v1::ReportWaitRequest* request,
                          v1::ReportWaitResponse* response) override {
    return guard_.Call(context, Right::kPublish,
                       [&] { return api_.ReportWait(*request, *response); });
  }

 private:
  StatsApi& api_;
  CallGuard& guard_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeStatsService(StatsApi& api,
                                                CallGuard& guard) {
  return std::make_unique<Stats>(api, guard);
}

}  // namespace unstick
