"""Make the sample phantoms, from a fixed seed: python sample_data/make_samples.py [FOLDER]"""

import sys
from pathlib import Path

import h5py
import nibabel
import numpy as np
import tifffile

# Label, centre and radii in mm (right, anterior, superior), and brightness. Later ones cover earlier ones.
HEAD = (
    (1, (0, 0, 0), (74, 94, 76), 620),  # scalp
    (2, (0, 0, 0), (69, 89, 71), 120),  # skull
    (3, (0, 0, 4), (63, 82, 61), 480),  # grey matter
    (4, (0, 0, 8), (52, 70, 46), 760),  # white matter
    (5, (-11, 2, 8), (7, 28, 11), 200),  # ventricles
    (5, (11, 2, 8), (7, 28, 11), 200),
    (41, (30, -32, 6), (9, 9, 9), 1050),  # a lesion, on one side so that a flip shows
    (60, (-30, 70, -36), (11, 11, 11), 300),  # eyes
    (60, (30, 70, -36), (11, 11, 11), 300),
)


def centred_grid(shape, spacing):
    return np.ix_(*((np.arange(n) - (n - 1) / 2) * step for n, step in zip(shape, spacing, strict=True)))


def squared_distance(grid, centre, radii):
    return sum(((axis - at) / radius) ** 2 for axis, at, radius in zip(grid, centre, radii, strict=True))


def make_head(folder, random):
    shape, spacing = (97, 121, 57), (1.75, 1.75, 3.0)
    grid = centred_grid(shape, spacing)
    labels, brightness = np.zeros(shape, np.uint8), np.zeros(shape)
    for label, centre, radii, value in HEAD:
        inside = squared_distance(grid, centre, radii) <= 1
        labels[inside], brightness[inside] = label, value
    scan = np.abs(brightness + random.normal(0, 18, shape)).round().astype(np.int16)

    matrix = nibabel.eulerangles.euler2mat(z=np.radians(6), x=np.radians(-12)) * spacing
    affine = nibabel.affines.from_matvec(matrix, (2, -14, 9) - matrix @ ((np.array(shape) - 1) / 2))
    for name, voxels, intent in (("head.nii", scan, "none"), ("labels.nii.gz", labels, "label")):
        image = nibabel.Nifti1Image(voxels, affine)
        image.set_qform(affine, "scanner")
        image.set_sform(affine, "scanner")
        image.header.set_xyzt_units("mm")
        image.header.set_intent(intent)
        image.header["descrip"] = b"poolcli head phantom"
        image.to_filename(folder / name)


def make_stack(folder, random):
    shape, spacing = (24, 160, 192), (1.0, 0.25, 0.25)
    grid = centred_grid(shape, spacing)
    photons = np.full(shape, 6.0)
    for centre in random.uniform(-1, 1, (30, 3)) * (9, 17, 21):
        radii = random.uniform(1.8, 3.2, 3)
        photons += random.uniform(80, 300) * np.exp(-(squared_distance(grid, centre, radii) ** 2))
    tifffile.imwrite(
        folder / "stack.tif",
        random.poisson(photons).astype(np.uint16),
        imagej=True,
        compression="zlib",
        resolution=(1 / spacing[2], 1 / spacing[1]),
        metadata={"axes": "ZYX", "spacing": spacing[0], "unit": "um"},
    )


def make_foam(folder, random):
    shape, spacing = (48, 80, 80), (4.0, 2.0, 2.0)
    grid = centred_grid(shape, spacing)
    pores = np.zeros(shape, np.uint16)
    for number, centre in enumerate(random.uniform(-1, 1, (90, 3)) * (96, 80, 80), start=1):
        pores[squared_distance(grid, centre, [random.uniform(6, 20)] * 3) <= 1] = number
    raw = (np.where(pores, 40, 180) + random.normal(0, 8, shape)).clip(0, 255).astype(np.uint8)
    with h5py.File(folder / "foam.h5", "w") as file:
        for name, voxels in (("raw", raw), ("pores", pores)):
            dataset = file.create_dataset(name, data=voxels, chunks=(16, 40, 40), compression="gzip")
            dataset.attrs["element_size_um"] = spacing
            for dimension, letter in zip(dataset.dims, "zyx", strict=True):
                dimension.label = letter


def make_activations(folder, random):
    np.save(folder / "activations.npy", random.standard_normal((2, 4, 12, 16, 16), np.float32).clip(0))


def main(folder):
    for seed, make in enumerate((make_head, make_stack, make_foam, make_activations)):
        make(folder, np.random.default_rng(seed))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
