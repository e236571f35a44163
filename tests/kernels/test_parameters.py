"""The parameter structs that Python fills against those that `csrc/` declares."""

import ctypes
import re
from importlib import resources

import pytest

from gears_kernels import attention_8bit, clusters, hopper_attention, hopper_linear, hopper_norm

STRUCTS = {
    "attention.cu": hopper_attention.Problem,
    "linear.cu": hopper_linear.Problem,
    "norm_fp8.cu": hopper_norm.Problem,
    "quantise_attention.cu": attention_8bit.Problem,
    "share.cuh": clusters.Share,
}
SCALAR_TYPES = {"int": ctypes.c_int, "i64": ctypes.c_int64, "float": ctypes.c_float}


def declared_fields(file):
    source = (resources.files("gears_kernels.csrc") / file).read_text()
    body = re.search(rf"struct {STRUCTS[file].__name__} \{{(.*?)\}};", source, re.DOTALL)[1]
    without_comments = re.sub(r"//.*", "", body)
    fields = []
    for type_name, names in re.findall(r"(?:const )?(\w+\*?) ([\w, ]+);", without_comments):
        field_type = ctypes.c_void_p if type_name.endswith("*") else SCALAR_TYPES[type_name]
        fields += [(name, field_type) for name in names.split(", ")]
    return fields


@pytest.mark.parametrize("file", STRUCTS)
def test_the_fields_have_the_names_types_and_order_of_the_source(file):
    assert list(STRUCTS[file]._fields_) == declared_fields(file)


@pytest.mark.parametrize("file", STRUCTS)
def test_a_misspelt_field_is_refused(file):
    with pytest.raises(AttributeError, match="tokns"):
        STRUCTS[file](tokns=1)
