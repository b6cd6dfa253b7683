"""The control plane: runs, versions, manifests, status, statistics, engines and GPU memory."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from unstick import _address, _checks
from unstick._connection import GRACE_SECONDS, Connection
from unstick._memory import current_gpu
from unstick._mismatch import PerToken, Report, RolloutVersion
from unstick._native import uuid_of
from unstick.credentials import Credentials
from unstick.errors import NotFoundError, RefusedError, UnavailableError, UnstickWarning
from unstick.layout import SavedTensor, layout_of
from unstick.records import (
    EngineStatus,
    InFlight,
    Route,
    RunStatus,
    RunSummary,
    SidecarStatus,
    TensorInfo,
    Version,
    engine_status_of,
    identity_of,
    in_flight_number,
    route_number,
    run_status_of,
    run_summary_of,
    sidecar_status_of,
    tensor_info_of,
    version_of,
)
from unstick.stats import Alarm, Figures, alarm_of, figures_of, parts_of
from unstick.v1 import control_pb2, engines_pb2, model_pb2, stats_pb2

if TYPE_CHECKING:
    from typing_extensions import Self

# Detecting an engine, or letting its update end, takes longer than a look at the status.
_CHANGE_SECONDS = 120.0
_STATS = "StatsService"


def _key_in(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, encoding="utf-8") as file:
            key = file.readline().strip()
    except (OSError, UnicodeDecodeError) as error:
        raise RefusedError(f"cannot read a key from api_key_file: {error}") from None
    if not key:
        raise RefusedError(f"api_key_file {os.fspath(path)!r} holds no key")
    return key


class Client:
    """Asks a sidecar about one run. It moves no weights. Arguments are as for Subscriber."""

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str = "default",
        timeout: float = 10.0,
        connect_timeout: float = 3.0,
        credentials: Credentials | None = None,
    ) -> None:
        self._run = _checks.text("run", run) or "default"
        self._timeout = _checks.seconds("timeout", timeout)
        connect_timeout = _checks.seconds("connect_timeout", connect_timeout)
        self._connection = Connection(_address.resolve(address), connect_timeout, credentials)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def status(self) -> RunStatus:
        """The current version, and what each subscriber holds."""
        request = control_pb2.GetStatusRequest(run=self._run)
        response = self._connection.call(
            "GetStatus", request, control_pb2.GetStatusResponse, self._timeout
        )
        return run_status_of(response.runs[0])

    def sidecars(self) -> list[SidecarStatus]:
        """All members, sorted by name, with those that are lost."""
        response = self._connection.call(
            "GetStatus",
            control_pb2.GetStatusRequest(),
            control_pb2.GetStatusResponse,
            self._timeout,
        )
        return [sidecar_status_of(member) for member in response.members]

    def runs(self) -> list[RunSummary]:
        """All that the ledger knows of, sorted by name."""
        request, response = control_pb2.ListRunsRequest(), control_pb2.ListRunsResponse
        runs = self._connection.call("ListRuns", request, response, self._timeout).runs
        return [run_summary_of(run) for run in runs]

    def delete_run(self, name: str) -> RunSummary:
        """Removes that run for good, with its statistics and all versions, pinned or not.

        It is refused while the run has publishers, engines or a load under way.
        """
        request = control_pb2.DeleteRunRequest(run=_checks.text("name", name))
        response = control_pb2.DeleteRunResponse
        return run_summary_of(
            self._connection.call("DeleteRun", request, response, _CHANGE_SECONDS).run
        )

    def pin(self, version: int, *, timeout: float = 120.0) -> Version:
        """Keeps a version loadable until `unpin`, and with --weights-dir over restarts too.

        One that is only on disk is read first, for up to `timeout` seconds.
        """
        timeout = _checks.seconds("timeout", timeout)
        request = control_pb2.PinVersionRequest(
            version=self._name_of(version), timeout_seconds=timeout
        )
        response = self._connection.call(
            "PinVersion", request, control_pb2.PinVersionResponse, timeout + GRACE_SECONDS
        )
        return version_of(response.version)

    def unpin(self, version: int) -> Version:
        request = control_pb2.UnpinVersionRequest(version=self._name_of(version))
        response = self._connection.call(
            "UnpinVersion", request, control_pb2.UnpinVersionResponse, _CHANGE_SECONDS
        )
        return version_of(response.version)

    def rollback(self, version: int, *, timeout: float = 120.0) -> Version:
        """Commits that version's bits as a new version, unless the current one has them.

        A trainer goes on as it was, and its next step replaces them. It waits up to `timeout`
        seconds for the disk, and for a step to end.
        """
        timeout = _checks.seconds("timeout", timeout)
        request = control_pb2.RollBackRequest(
            version=self._name_of(version), timeout_seconds=timeout
        )
        response = self._connection.call(
            "RollBack", request, control_pb2.RollBackResponse, timeout + GRACE_SECONDS
        )
        return version_of(response.version)

    def _name_of(self, version: int) -> control_pb2.VersionName:
        number = _checks.whole("version", version, least=1)
        return control_pb2.VersionName(run=self._run, number=number, identity=identity_of(version))

    def add_engine(
        self,
        url: str,
        *,
        name: str = "",
        route: Route = "auto",
        in_flight: InFlight = "drain",
        in_turn: str = "",
        serve_share: float = 0.75,
        rename: Mapping[str, str] | None = None,
        skip: Iterable[str] = (),
        sidecar: str = "",
        folder: str | os.PathLike[str] = "",
        keep_last: int = 2,
        reload_path: str = "",
        reload_body: Mapping[str, object] | None = None,
        verify_every: float = 60.0,
        timeout: float = 120.0,
        api_key: str = "",
        api_key_file: str | os.PathLike[str] = "",
    ) -> EngineStatus:
        """Has the coordinator keep the server at `url` on this run's current version.

        The arguments are the flags of `unstick engines add`. It raises unless the server answers
        and offers the route, and returns before the first load: see `wait_for_engines`.
        """
        text = _checks.text
        spec = engines_pb2.EngineSpec(
            url=text("url", url),
            name=text("name", name),
            run=self._run,
            route=route_number(route),
            in_flight=in_flight_number(in_flight),
            in_turn=text("in_turn", in_turn),
            serve_share=_checks.share("serve_share", serve_share),
            skip=[text("skip", one) for one in ([skip] if isinstance(skip, str) else skip)],
            sidecar=text("sidecar", sidecar),
            folder=text("folder", os.path.abspath(folder) if folder else ""),
            keep_last=_checks.whole("keep_last", keep_last, least=1, bits=32),
            reload_path=text("reload_path", reload_path),
            reload_body="" if reload_body is None else json.dumps(reload_body),
            verify_every_seconds=_checks.seconds("verify_every", verify_every),
            timeout_seconds=_checks.seconds("timeout", timeout),
            api_key=api_key,
        )
        if api_key_file:
            if api_key:
                raise RefusedError("give either api_key or api_key_file, not both")
            spec.api_key = _key_in(api_key_file)
            spec.api_key_file = text("api_key_file", os.path.abspath(api_key_file))
        for pattern, replacement in (rename or {}).items():
            spec.rename.add(
                pattern=text("rename", pattern), replacement=text("rename", replacement)
            )
        request = control_pb2.AddEngineRequest(spec=spec)
        response = self._connection.call(
            "AddEngine", request, control_pb2.AddEngineResponse, _CHANGE_SECONDS
        )
        return engine_status_of(response.engine)

    def engines(self) -> list[EngineStatus]:
        """This run's, sorted by name."""
        try:
            return list(self.status().engines)
        except NotFoundError:
            return []

    def remove_engine(self, name: str) -> EngineStatus:
        """Leaves the engine with this name or URL as it is: paused, if its last load failed."""
        request = control_pb2.RemoveEngineRequest(name=_checks.text("name", name))
        response = self._connection.call(
            "RemoveEngine", request, control_pb2.RemoveEngineResponse, _CHANGE_SECONDS
        )
        return engine_status_of(response.engine)

    def wait_for_engines(
        self, version: int | None = None, *, timeout: float = 120.0
    ) -> list[EngineStatus]:
        """Waits until each engine that is awake serves `version` or a later one.

        The default is the current version. Each engine is looked at afresh, so this is the call
        to make after waking one. A DeadlineError names those that are late, and why. No
        `serve_share` delays it. A `Version` that is not this run's is refused.
        """
        request = control_pb2.AwaitEnginesRequest(
            run=self._run,
            version=0 if version is None else _checks.whole("version", version, least=1),
            timeout_seconds=_checks.seconds("timeout", timeout),
            identity=identity_of(version),
        )
        response = self._connection.call(
            "AwaitEngines",
            request,
            control_pb2.AwaitEnginesResponse,
            request.timeout_seconds + GRACE_SECONDS,
        )
        return [engine_status_of(engine) for engine in response.engines]

    def release_device(self, gpu: int | None = None, *, timeout: float = 60.0) -> None:
        """Has a sidecar hand its GPU memory back. It works on, from pinned host memory.

        It is the sidecar of CUDA device `gpu`, by default PyTorch's current one, or else the
        sidecar at the address. It waits up to `timeout` seconds for a step or loads to end.
        """
        self._release(gpu, timeout, reclaim=False)

    def reclaim_device(self, gpu: int | None = None, *, timeout: float = 60.0) -> None:
        """Undoes `release_device`."""
        self._release(gpu, timeout, reclaim=True)

    def _release(self, gpu: int | None, timeout: float, *, reclaim: bool) -> None:
        timeout = _checks.seconds("timeout", timeout)
        uuid = uuid_of(current_gpu() if gpu is None else _checks.whole("gpu", gpu, bits=31))
        with contextlib.ExitStack() as stack:
            connection = self._connection
            if uuid and (better := connection.better_address(uuid)):
                connection = connection.another(better)
                stack.callback(connection.close)
            if uuid and connection.sidecar.gpu not in ("", uuid):
                raise NotFoundError(f"no sidecar serves the GPU {uuid}")
            request = control_pb2.ReleaseDeviceRequest(reclaim=reclaim, timeout_seconds=timeout)
            response = control_pb2.ReleaseDeviceResponse
            connection.call("ReleaseDevice", request, response, timeout + GRACE_SECONDS)

    def manifest(self) -> list[TensorInfo]:
        """The current version's tensors, sorted by name."""
        definition = self._definition()
        return [tensor_info_of(tensor, definition.mode) for tensor in definition.tensors]

    def layout(self) -> list[SavedTensor]:
        """Those tensors of the run's checkpoint that differ from the manifest's."""
        return layout_of(self._definition().layout)

    def _definition(self, *, with_files: bool = False) -> model_pb2.Definition:
        request = control_pb2.GetRunRequest(run=self._run, without_files=not with_files)
        return self._connection.call(
            "GetRun", request, control_pb2.GetRunResponse, self._timeout
        ).definition

    def versions(self, *, after: int = 0) -> list[Version]:
        """The versions above `after`, oldest first.

        Those with `weights_held` or `on_disk` can be loaded.
        """
        request = control_pb2.ListVersionsRequest(
            run=self._run, after=_checks.whole("after", after), check_disk=True
        )
        versions: list[Version] = []
        while True:
            page = self._connection.call(
                "ListVersions", request, control_pb2.ListVersionsResponse, self._timeout
            )
            if page.warning:
                warnings.warn(page.warning, UnstickWarning, stacklevel=2)
            if not page.versions:
                return versions
            versions += map(version_of, page.versions)
            request.after, request.check_disk = versions[-1].number, False

    def watch(self, *, after: int | None = None, timeout: float | None = None) -> Iterator[Version]:
        """Yields versions in order as they are committed, for up to `timeout` seconds in all.

        It starts above `after`, or else with the version that is current at the first `next`.
        So it does if `after` is a `Version` that is not this run's.
        """
        request = control_pb2.WatchVersionsRequest(run=self._run, identity=identity_of(after))
        if after is not None:
            request.after = _checks.whole("after", after)
        if timeout is not None:
            timeout = _checks.seconds("timeout", timeout)
        return (version_of(event.version) for event in self._connection.watch(request, timeout))

    def stats(
        self, version: int | None = None, *, prefix: str = "", histograms: bool = False
    ) -> Figures:
        """A version's figures, as a flat dict of finite numbers for TensorBoard or W&B.

        The keys are `version`, `step`, `model/FIGURE`, `stages/STAGE`, `mismatch/FIGURE` for lag 0,
        `mismatch/lag_N/FIGURE` and `mismatch/lag_unknown/FIGURE`, each after `prefix`. A figure
        that has no value is left out. `histograms` adds a key for each bucket.

        The default is the current version. Just after a step that has no mismatch reports yet, so
        those of the version before stand in; `mismatch/version` says whose they are.
        """
        request = self._stats_request(version, histograms)
        request.newest = 2 if version is None else 0
        return figures_of(self._get_stats(request), _checks.text("prefix", prefix))

    def stats_range(
        self, first: int = 1, last: int | None = None, *, prefix: str = "", histograms: bool = False
    ) -> list[Figures]:
        """`stats` of each version from `first` up to and including `last`, or the current one."""
        prefix = _checks.text("prefix", prefix)
        request = self._stats_request(None, histograms)
        request.first = _checks.whole("first", first, least=1)
        request.last = 0 if last is None else _checks.whole("last", last, least=1)
        return [figures_of([one], prefix) for one in self._get_stats(request)]

    def waited_for(self, version: int | None = None) -> str | None:
        """Whom the trainer waited for in a version's stage `waited`, such as "engine gen"."""
        (stats,) = self._get_stats(self._stats_request(version, histograms=False))
        return stats.stages.waited_for or None

    def _report_wait(
        self, version: Version, seconds: float, waited_for: str, ongoing: bool
    ) -> None:
        request = stats_pb2.ReportWaitRequest(
            run=self._run,
            version=version,
            identity=identity_of(version),
            seconds=seconds,
            waited_for=waited_for[:250],  # The limit is 1,000 bytes.
            ongoing=ongoing,
        )
        response = stats_pb2.ReportWaitResponse
        self._connection.call("ReportWait", request, response, self._timeout, service=_STATS)

    def layer_stats(
        self, version: int | None = None, *, histograms: bool = False
    ) -> dict[str, Figures]:
        """Each layer's sticking figures, in the model's order. Not all old versions keep them."""
        request = self._stats_request(version, histograms)
        request.detail = stats_pb2.DETAIL_LAYERS
        (stats,) = self._get_stats(request)
        return parts_of(stats, stats.layers)

    def tensor_stats(
        self, version: int | None = None, *, worst: int | None = None, histograms: bool = False
    ) -> dict[str, Figures]:
        """The same for each tensor, or for the `worst` few. The worst comes first."""
        request = self._stats_request(version, histograms)
        request.detail = stats_pb2.DETAIL_TENSORS
        request.worst = 0 if worst is None else _checks.whole("worst", worst, least=1, bits=32)
        (stats,) = self._get_stats(request)
        return parts_of(stats, stats.tensors)

    def _stats_request(self, version: int | None, histograms: bool) -> stats_pb2.GetStatsRequest:
        number = 0 if version is None else _checks.whole("version", version, least=1)
        return stats_pb2.GetStatsRequest(
            run=self._run, first=number, last=number, brief=not histograms
        )

    def _get_stats(self, request: stats_pb2.GetStatsRequest) -> list[stats_pb2.VersionStats]:
        versions: list[stats_pb2.VersionStats] = []
        while True:
            page = self._connection.call(
                "GetStats", request, stats_pb2.GetStatsResponse, self._timeout, service=_STATS
            )
            versions += page.versions
            if not page.next:
                return versions
            request.first, request.last, request.newest = page.next, page.last, 0

    def alarms(self) -> list[Alarm]:
        """Those that stand now, as `unstick doctor` prints them."""
        return [alarm_of(alarm) for alarm in self._get_alarms().alarms]

    def notes(self) -> list[Alarm]:
        """What may be wrong, but is not clear yet."""
        return [alarm_of(note) for note in self._get_alarms().notes]

    def _get_alarms(self) -> stats_pb2.GetAlarmsResponse:
        request = stats_pb2.GetAlarmsRequest(run=self._run)
        return self._connection.call(
            "GetAlarms", request, stats_pb2.GetAlarmsResponse, self._timeout, service=_STATS
        )

    def report_mismatch(
        self,
        trainer_log_probs: PerToken,
        rollout_log_probs: PerToken,
        *,
        trainer_version: int,
        rollout_version: RolloutVersion,
        mask: PerToken | None = None,
        temperature: float = 1.0,
        report_id: str | None = None,
    ) -> None:
        """Adds sampled tokens to the mismatch figures of `trainer_version`.

        Any rank may call it, any number of times. If the connection is lost, it retries once.

        Args:
            trainer_log_probs, rollout_log_probs: A row for each sequence, or one sequence: PyTorch
                tensors on any device, NumPy arrays, or lists of rows of any lengths. A token with
                a NaN, an infinity or None is counted and left out.
            trainer_version: The version that the trainer computed with.
            rollout_version: The one that the engine sampled with, or one for each sequence. With
                None, or a `Version` that is not this run's, the lag is unknown, and the tokens
                raise no alarm.
            mask: 1 or True for each token that counts. With it, one side may lack the padding
                that the other has on the right.
            temperature: At which both sides took their log-probabilities.
            report_id: Calls with the same id and trainer's version count once, whoever makes them.
        """
        _checks.whole("trainer_version", trainer_version, least=1)
        if report_id is not None and not _checks.text("report_id", report_id):
            raise RefusedError("report_id must not be empty")
        report = Report(trainer_log_probs, rollout_log_probs, mask, temperature, rollout_version)
        self._send_report(report, trainer_version, report_id)

    def _send_report(self, report: Report, version: int, report_id: str | None = None) -> None:
        def send(connection: Connection, request: stats_pb2.ReportMismatchRequest) -> None:
            response = stats_pb2.ReportMismatchResponse
            connection.call("ReportMismatch", request, response, self._timeout, service=_STATS)

        for request in report.requests(self._run, version, report_id):
            try:
                send(self._connection, request)
            except UnavailableError:
                again = self._connection.another()
                with contextlib.closing(again):
                    send(again, request)
