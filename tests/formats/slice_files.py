"""Writes the formats that poolcli only reads, with their usual libraries."""

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

AXIAL = (1, 0, 0, 0, 1, 0)
ORIGIN = (-20.5, 11.25, 300)
SECRETS = {
    "PatientName": "Quixote^Dulcinea",
    "PatientID": "MRN7741205",
    "PatientBirthDate": "19470312",
    "StudyDate": "20190823",
    "InstitutionName": "Toboso General",
    "SeriesDescription": "Dulcinea follow-up",
    "ImageComments": "Quixote moved",
    "StudyInstanceUID": "1.2.826.0.1.7741205",
}
ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane, bits: imagecodecs.jpeg8_encode(
        _unsigned(plane, bits), lossless=True, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda plane, bits: imagecodecs.jpegls_encode(_unsigned(plane, bits)),
    uid.JPEG2000Lossless: lambda plane, bits: imagecodecs.jpeg2k_encode(
        plane, codecformat="j2k", reversible=True, bitspersample=bits
    ),
    uid.JPEGBaseline8Bit: lambda plane, bits: imagecodecs.jpeg8_encode(plane, subsampling="444"),
}


def _unsigned(plane, bits):
    return plane.view(f"u{plane.itemsize}") & (2**bits - 1)


def write_pictures(folder, planes, suffix=".png", name="slice_{}", **options):
    """Numbered from 8, so that the order of their names is not theirs."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, plane in enumerate(planes, 8):
        image = plane if isinstance(plane, Image.Image) else Image.fromarray(plane)
        image.save(folder / (name.format(number) + suffix), **options)
    return folder


def decimals(values):
    return [f"{value:.9g}" for value in values]


def dataset(kind=uid.CTImageStorage, series=3, **elements):
    """An element given as None is left out."""
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    own = {
        "SOPClassUID": kind,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": "CT",
        "SeriesNumber": series,
    }
    own["SeriesInstanceUID"] = f"{SECRETS['StudyInstanceUID']}.{series}"
    image.update({key: value for key, value in (SECRETS | own | elements).items() if value is not None})
    return image


def save(path, image, pixels=None, bits=None, syntax=uid.ExplicitVRLittleEndian, colour=False, pieces=1):
    if pixels is not None:
        bits = bits or 8 * pixels.itemsize
        photometric = image.get("PhotometricInterpretation", "RGB" if colour else "MONOCHROME2")
        image.set_pixel_data(pixels, photometric, bits, generate_instance_uid=False)
    if syntax in ENCODERS:
        planes = pixels if "NumberOfFrames" in image else [pixels]
        frames = [ENCODERS[syntax](np.ascontiguousarray(plane), bits) for plane in planes]
        image.PixelData = encaps.encapsulate(frames, pieces, has_bot=False)
        image["PixelData"].VR = "OB"
    elif syntax == uid.RLELossless:
        image.compress(syntax, generate_instance_uid=False)
    elif syntax == uid.ExplicitVRBigEndian:
        image.PixelData = pixels.byteswap().tobytes()
    image.file_meta.TransferSyntaxUID = syntax
    image.save_as(path, enforce_file_format=True)
    return path


def write_series(
    folder, planes, orientation=AXIAL, step=(0, 0, 2.5), each=lambda z: {}, name="IM{}", **shared
):
    """The files in order of position, which is the order neither of their names nor of their numbers."""
    folder.mkdir(parents=True, exist_ok=True)
    storage = {key: shared.pop(key) for key in ("bits", "syntax", "colour", "pieces") if key in shared}
    paths = []
    for z, number in enumerate(np.random.default_rng(2).permutation(len(planes))):
        placed = {
            "ImagePositionPatient": decimals(ORIGIN + z * np.array(step)),
            "ImageOrientationPatient": decimals(orientation),
            "PixelSpacing": [0.8, 0.5],
            "InstanceNumber": len(planes) - z,
        }
        image = dataset(**placed | shared | each(z))
        paths.append(save(folder / name.format(number), image, planes[z], **storage))
    return paths


def item(**elements):
    found = Dataset()
    found.update(elements)
    return [found]


def write_enhanced(path, planes, places, each=lambda frame: {}, series=3, **storage):
    """One file whose frames are the slices at `places`."""
    image = dataset(uid.EnhancedCTImageStorage, series, InstanceNumber=1)
    image.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=[0, 1, 0, 0, 0, -1]),
        PixelMeasuresSequence=item(PixelSpacing=[0.8, 0.5], SliceThickness=3),
    )
    image.PerFrameFunctionalGroupsSequence = [
        *(
            item(PlanePositionSequence=item(ImagePositionPatient=[7 - 2 * int(z), -4, 9]), **each(frame))[0]
            for frame, z in enumerate(places)
        )
    ]
    return save(path, image, planes, **storage)
