"""Checks what Covey loads, moves and saves against Python's safetensors and NumPy's slices."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import load_file, save_file

Tensors = dict[str, Any]

BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}


def small_model() -> Tensors:
    random = np.random.default_rng(1)
    shapes = {"wte": (1003, 768), "qkv": (96, 290), "bias": (97,), "mask": (1, 1, 33, 33)}
    shapes |= {"thin": (3, 2), "scalar": (), "empty": (0, 5), 'größe "重み" 🐦\n': (5, 7, 3)}
    return {
        f"{name}.{dtype}": np.asarray(random.normal(0, 50, shape)).astype(dtype)
        for name, shape in shapes.items()
        for dtype in ("float32", "float16", "int64", "bool")
    }


def write_every_dtype(path: Path) -> None:
    """NumPy lacks most of the format's types, so this file is put together directly."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for bits, names in BITS.items():
        for name in names.split():
            span = [end, end := end + 3 * bits]
            header[name] = {"dtype": name, "shape": [3, 8], "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + np.random.default_rng(2).bytes(end))


def contents(path: Path) -> tuple[Tensors, Any]:
    with safetensors.safe_open(path, "np") as file:
        return dict(safetensors.deserialize(path.read_bytes())), file.metadata()


def check_copy(command: list[str], original: Path, copy: Path) -> None:
    subprocess.run([*command, "--in", original, "--out", copy], check=True)
    expected = contents(original)
    assert contents(copy) == expected, f"the copy of {original} differs"
    print(f"{original.name}: {len(expected[0])} tensors and the metadata are equal", flush=True)


def write_sharded(model: Tensors, folder: Path) -> None:
    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(model)}
    for file in set(files.values()):
        save_file({name: model[name] for name in model if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def digest(data: bytes) -> str:
    """Poly1305, under the key that the manual gives."""
    key = int.from_bytes(b"The digest of a block of a shard", "little")
    factor, total = key & 0x0FFFFFFC0FFFFFFC0FFFFFFC0FFFFFFF, 0
    for at in range(0, len(data), 16):
        word = int.from_bytes(data[at : at + 16] + b"\1", "little")
        total = (total + word) * factor % (2**130 - 5)
    return ((total + (key >> 128)) % 2**128).to_bytes(16, "little").hex()


def check_record(path: Path, model: Tensors) -> None:
    """Reads a shard as the manual describes it."""
    record = json.loads(contents(path)[1]["covey.shard"])
    for key, block in load_file(path).items():
        place = record["blocks"][key]
        whole = model[place.get("name", key)]
        box = [slice(at, at + size) for at, size in zip(place["start"], block.shape, strict=True)]
        assert place["whole"] == list(whole.shape), key
        assert whole[tuple(box)].tobytes() == block.tobytes(), key
        assert place["digest"] == digest(block.tobytes()), key


def check_joined(weight_sync: str, model: Tensors, folder: Path) -> None:
    (mesh := folder / "mesh").mkdir()
    for rank in range(4):
        check_record((folder / f"rank{rank}").rename(mesh / f"{rank}.safetensors"), model)
    command = [weight_sync, "--trainers", "3", "--in", str(mesh), "--out", str(folder / "joined")]
    subprocess.run(command, check=True)
    save_file(model, folder / "expected", {"format": "pt"})
    assert contents(folder / "joined") == contents(folder / "expected")
    print("4 ranks' shards, loaded by 3, equal the model")


def check_reshard(job: str, device: str, model: Tensors, folder: Path) -> None:
    write_sharded(model, folder)
    subprocess.run([job, "reshard", folder, folder / "rank", device], check=True)
    for rank in range(4):
        held = load_file(folder / f"rank{rank}")
        assert held.keys() == model.keys()
        for index, name in enumerate(sorted(model, key=str.encode)):
            whole = model[name]
            axis = -(index % 2)
            part = np.array_split(whole, 4, axis)[rank] if whole.ndim > 1 else whole
            assert (held[name].dtype, held[name].shape) == (part.dtype, part.shape), name
            assert held[name].tobytes() == part.tobytes(), name
    print(f"8 row shards to 4 tensor-parallel ranks: {len(model)} tensors equal NumPy's slices")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weight_sync")
    parser.add_argument("weights_job")
    parser.add_argument("--checkpoint", type=Path, help="a real model's safetensors file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        original = flags.checkpoint or folder / "small"
        if not flags.checkpoint:
            save_file(small_model(), original, {"format": "pt", "note": "ü"})
        write_every_dtype(folder / "dtypes")
        for backend in ["cuda"] if flags.device == "cuda" else ["shm", "tcp"]:
            command = [flags.weight_sync, "--device", flags.device, "--backend", backend]
            check_copy(command, original, folder / "copy")
            check_copy(command, folder / "dtypes", folder / "copy")
        check_reshard(flags.weights_job, flags.device, load_file(original), folder)
        check_joined(flags.weight_sync, load_file(original), folder)


if __name__ == "__main__":
    main()
