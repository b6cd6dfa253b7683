"""Real sidecars that join one coordinator, and their clients."""

from safetensors.numpy import save_file

from support import ranks
from support.sidecar import eventually, succeeds
from support.weights import masters

BUCKET = 4096

# Around one bucket, several buckets, uneven, fused experts, and fewer rows than ranks.
MODEL = {
    "under": masters(BUCKET // 2 - 1),
    "over": masters(BUCKET // 2 + 1),
    "triple": masters(3 * BUCKET // 2),
    "uneven": masters(7, 301),
    "experts": masters(8, 67, 33),
    "thin": masters(1, 5),
}

MODEL_BYTES = 2 * sum(tensor.size for tensor in MODEL.values())


class Cluster:
    def __init__(self, serve, spawn, on_gpus, folder):
        self._serve, self.spawn, self.on_gpus, self._folder = serve, spawn, on_gpus, folder
        self.flags = ["--bucket-size", str(BUCKET), "--chunk-size", str(BUCKET)]
        self.network = None
        self.maps = False  # Otherwise even sidecars of one host use their links.
        self.head = None
        self.sidecars = {}
        self.use(MODEL)

    def use(self, tensors):
        self.masters = self._folder / "masters.safetensors"
        save_file(tensors, self.masters)

    def rounded(self, step):
        path = self._folder / f"rounded-{step}.safetensors"
        succeeds("round", self.masters, path, "--step", step)
        return path

    def start_coordinator(self, *flags):
        self.head = self._start(*flags, command="coordinator")
        return self.head

    def add(self, name, *flags, gpu=None, env=None, beside=None):
        """The first has the coordinator inside, unless that runs alone. Each has its own GPU.

        On a network each has its own host too, unless it is `beside` another.
        """
        if gpu is None:
            gpu = len(self.sidecars)
        # Without maps each sees only its own, as under a scheduler. The clients see them all.
        seen = [gpu, *(other for other in range(4) if self.maps and other != gpu)]
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, seen))} | (env or {})
        if not self.maps and "--within-host" not in flags:
            flags += ("--within-host", "link")
        words = ["--name", name, "--device", "cuda:0" if self.on_gpus else "cpu", *self.flags]
        sidecar = self._start(*words, *flags, env=env, beside=self.sidecars.get(beside))
        sidecar.gpu = gpu if self.on_gpus else None
        self.sidecars[name] = sidecar
        self.head = self.head or sidecar
        return sidecar

    def trainers(self, *names, cuts=None, **options):
        cuts = cuts or [ranks.rows(rank, len(names)) for rank in range(len(names))]
        return [
            self._client(ranks.Trainer, name, cut, rank=rank, world_size=len(names), **options)
            for rank, (name, cut) in enumerate(zip(names, cuts, strict=True))
        ]

    def engine(self, sidecar, cut=ranks.whole, **options):
        return self._client(ranks.Engine, sidecar, cut, **{"name": sidecar} | options)

    def traffic(self):
        """Each sidecar's bytes over its links, sent and received, as it counts them now."""
        members = {one["sidecar"]["name"]: one["last_seen"] for one in self._members()}
        for _ in range(2):  # The first heartbeat may have left before now.
            eventually(lambda seen=members: self._all_heard_since(seen))
            members = {one["sidecar"]["name"]: one["last_seen"] for one in self._members()}
        return {
            m["sidecar"]["name"]: (m["bytes_sent"], m["bytes_received"]) for m in self._members()
        }

    def _members(self):
        return [one for one in self.head.json("status")["members"] if one["lost"] is None]

    def _all_heard_since(self, seen):
        return all(one["last_seen"] != seen[one["sidecar"]["name"]] for one in self._members())

    def _client(self, kind, sidecar, cut, **options):
        sidecar = self.sidecars[sidecar]
        options.setdefault("gpu", sidecar.gpu)
        return self.spawn(kind, sidecar.address, self.masters, cut, **options)

    def _start(self, *flags, beside=None, **options):
        ip, prefix = None, ()
        if self.network is not None:
            ip, prefix = (beside.ip, beside.prefix) if beside else self.network.add_host()
        if self.head is not None:
            flags += ("--join", f"{self.head.ip}:7316" if ip else self.head.address)
        elif ip:
            flags += ("--listen", f"{ip}:7316", "--insecure")
        sidecar = self._serve(*flags, prefix=prefix, **options)
        sidecar.ip, sidecar.prefix = ip, prefix
        return sidecar


def together(processes, method, *args, **options):
    for process in processes:
        process.begin(method, *args, **options)
    return [process.result() for process in processes]


def call(process, method, *args, **options):
    return process.begin(method, *args, **options).result()
