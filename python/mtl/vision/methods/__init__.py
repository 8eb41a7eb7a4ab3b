"""The registry of methods. Each method is a `Network`, and all share one training loop."""

from mtl.vision.methods.admtl import Admtl, AdmtlFrozenMask, AdmtlUnmasked
from mtl.vision.methods.auto import AutoNetwork
from mtl.vision.methods.baselines import Finetune, SharedTrunk, SingleTask
from mtl.vision.methods.cross_stitch import CrossStitch, Nddr
from mtl.vision.methods.lssa import Lssa
from mtl.vision.methods.mtal import Mtal
from mtl.vision.methods.network import Network
from mtl.vision.methods.probe import Probe
from mtl.vision.methods.sgsu import Sgsu

METHODS: dict[str, type[Network]] = {
    "auto": AutoNetwork,
    "admtl": Admtl,
    "admtl-unmasked": AdmtlUnmasked,
    "admtl-frozen-mask": AdmtlFrozenMask,
    "single": SingleTask,
    "shared": SharedTrunk,
    "cross-stitch": CrossStitch,
    "nddr": Nddr,
    "mtal": Mtal,
    "lssa": Lssa,
    "sgsu": Sgsu,
    "probe": Probe,
    "finetune": Finetune,
}
