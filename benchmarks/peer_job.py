"""One peer's whole job as a process: `peer_job.py NAME INPUT OUTPUT`. Each imports only what it needs."""

import os
import sys

PYRAMID_LEVELS = 3
CHUNK = 64


def halve(volume):
    import tinybrain

    return tinybrain.downsample_with_averaging(volume.T, (2, 2, 2))[0].T


def simpleitk(source, target):
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.BinShrink(SimpleITK.ReadImage(source), (2, 2, 2)), target)


def simpleitk_resample(source, target, voxel_size):
    import math

    import SimpleITK

    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(source) if os.path.isdir(source) else source
    image, spacing = SimpleITK.ReadImage(files), float(voxel_size)
    steps = [spacing / own for own in image.GetSpacing()]
    resampler = SimpleITK.ResampleImageFilter()
    resampler.SetSize([math.ceil(length / step) for length, step in zip(image.GetSize(), steps, strict=True)])
    resampler.SetOutputSpacing([spacing] * 3)
    resampler.SetOutputOrigin(
        image.TransformContinuousIndexToPhysicalPoint([(step - 1) / 2 for step in steps])
    )
    resampler.SetOutputDirection(image.GetDirection())
    SimpleITK.WriteImage(resampler.Execute(image), target)


def nibabel_tinybrain(source, target):
    import nibabel
    import numpy

    image = nibabel.load(source)
    # tinybrain's fast path is for unsigned types, which these values fit.
    small = halve(numpy.asarray(image.dataobj).T.view("u2")).view(image.get_data_dtype())
    nibabel.save(nibabel.Nifti1Image(small.T, image.affine @ numpy.diag([2, 2, 2, 1])), target)


def tifffile_tinybrain(source, target):
    import tifffile

    tifffile.imwrite(target, halve(tifffile.imread(source)), photometric="minisblack")


def h5py_tinybrain(source, target):
    import h5py

    with h5py.File(source) as big, h5py.File(target, "w") as small:
        data = big["data"]
        small.create_dataset(
            "data", data=halve(data[()]), chunks=data.chunks, compression="gzip", compression_opts=1
        )


def tensorstore_driver(source, target):
    import tensorstore

    context = tensorstore.Context({"file_io_sync": False})
    big = tensorstore.open(
        {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{source}/0"}}, context=context
    ).result()
    view = tensorstore.downsample(big, (2, 2, 2), "mean")
    metadata = big.spec().to_json()["metadata"] | {"shape": list(view.shape)}
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{target}/0"}, "metadata": metadata}
    tensorstore.open(spec, create=True, context=context).result().write(view).result()


def ngff_zarr(source, target, method, codec):
    import json

    import ngff_zarr
    import tifffile

    image = ngff_zarr.to_ngff_image(tifffile.memmap(source, mode="r"), dims=("z", "y", "x"))
    factors = [dict.fromkeys("zyx", 2**level) for level in range(1, PYRAMID_LEVELS)]
    levels = ngff_zarr.to_multiscales(
        image, factors, method=ngff_zarr.Methods[method], chunks=CHUNK, cache=False
    )
    ngff_zarr.to_ngff_zarr(target, levels, version="0.5", compressors=[json.loads(codec)])


def libvips_pyramid(source, target):
    import pyvips

    image = pyvips.Image.tiffload(source, access="sequential")
    tiles = {"tile": True, "tile_width": 256, "tile_height": 256}
    image.tiffsave(
        target, pyramid=True, subifd=True, compression="deflate", level=1, predictor="none", **tiles
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
