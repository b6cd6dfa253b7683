"""StatsService, over plain gRPC."""

import grpc

from unstick.v1 import stats_pb2


def call(sidecar, method, **request):
    message = getattr(stats_pb2, f"{method}Request")
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(sidecar.address, options) as channel:
        stub = channel.unary_unary(
            f"/unstick.v1.StatsService/{method}",
            message.SerializeToString,
            getattr(stats_pb2, f"{method}Response").FromString,
        )
        return stub(message(**request), timeout=60)


def stats(sidecar, **request):
    """The first page's VersionStats, oldest first."""
    return list(call(sidecar, "GetStats", **request).versions)


def alarms(sidecar, **request):
    """A response, with `alarms` and `notes`."""
    return call(sidecar, "GetAlarms", **request)


def names_of(found):
    return [stats_pb2.AlarmKind.Name(one.kind).removeprefix("ALARM_KIND_").lower() for one in found]


def alarm_names(sidecar, **request):
    return names_of(alarms(sidecar, **request).alarms)
