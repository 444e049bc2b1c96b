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


def acquire_zarr(source, target, codec, files):
    import json

    import acquire_zarr as az
    import tifffile

    volume, settings = tifffile.memmap(source, mode="r"), json.loads(codec)["configuration"]
    if "cname" in settings:
        compression = {"compressor": az.Compressor.BLOSC1, "codec": az.CompressionCodec.BLOSC_LZ4}
        compression |= {"level": settings["clevel"], "shuffle": 1}
    else:
        compression = {"compressor": az.Compressor.ZSTD, "codec": az.CompressionCodec.ZSTD}
        compression |= {"level": settings["level"]}
    dimensions = [
        az.Dimension(
            name=name,
            kind=az.DimensionType.SPACE,
            array_size_px=length,
            chunk_size_px=CHUNK,
            shard_size_chunks=length // CHUNK if files == "shards" and name != "z" else 1,
        )
        for name, length in zip("zyx", volume.shape, strict=True)
    ]
    array = az.ArraySettings(
        dimensions=dimensions,
        data_type=volume.dtype,
        compression=az.CompressionSettings(**compression),
        downsampling_method=az.DownsamplingMethod.MEAN,
        max_levels=PYRAMID_LEVELS - 1,
    )
    stream = az.ZarrStream(az.StreamSettings(store_path=target, arrays=[array]))
    for plane in volume:
        stream.append(plane)
    stream.close()


def floor(source, target, codec):
    """poolcli's start-up, then one read of each chunk, and as many chunks compressed and written as the job has.

    From a TIFF the job is a pyramid, and from Zarr a halving. Chunks of level 0 stand in for the pooled ones.
    """
    import itertools
    import json
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import imagecodecs
    import numpy

    import poolcli

    settings, is_pyramid = json.loads(codec)["configuration"], source.endswith(".tif")
    poolcli.pool_file(source, target, "avg", factor=2, region="z=0:2,y=0:2,x=0:2", chunks=1)
    if "cname" in settings:
        options = {"compressor": settings["cname"], "shuffle": 1, "typesize": 2, "numthreads": 1}
        encode = lambda chunk: imagecodecs.blosc_encode(chunk, settings["clevel"], **options)  # noqa: E731
        decode = lambda coded: imagecodecs.blosc_decode(memoryview(coded)[:-4], numthreads=1)  # noqa: E731
    else:
        encode = lambda chunk: imagecodecs.zstd_encode(chunk, settings["level"])  # noqa: E731
        decode = imagecodecs.zstd_decode
    if is_pyramid:
        import tifffile

        volume = numpy.asarray(tifffile.memmap(source, mode="r"))
        spans = [[slice(at, at + CHUNK) for at in range(0, length, CHUNK)] for length in volume.shape]
        places = list(itertools.product(*spans))
    else:
        places = sorted(Path(source).glob("0/c/*/*/*"))
    levels = range(PYRAMID_LEVELS) if is_pyramid else [1]

    def work(number):
        place = places[number]
        chunk = volume[place].copy() if is_pyramid else decode(place.read_bytes())
        for level in levels:
            if number * 1021 % len(places) < len(places) // 8**level:  # These are spread over the volume.
                Path(target, f"{level}-{number}").write_bytes(encode(chunk))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(work, range(len(places))))
    os._exit(0)  # As poolcli's command does.


def libvips_pyramid(source, target):
    import pyvips

    image = pyvips.Image.tiffload(source, access="sequential")
    tiles = {"tile": True, "tile_width": 256, "tile_height": 256}
    image.tiffsave(
        target, pyramid=True, subifd=True, compression="deflate", level=1, predictor="none", **tiles
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
