"""The vendor's ready-made functions."""

from torch_npu._import_hooks import also_import_as
from torch_npu.contrib.function import _attention, _detection, _elementwise
from torch_npu.contrib.function._attention import (
    fuse_add_softmax_dropout,
    matmul_transpose,
    npu_fused_attention,
    npu_fused_attention_with_layernorm,
)
from torch_npu.contrib.function._detection import (
    npu_batched_multiclass_nms,
    npu_bbox_coder_decode_xywh2xyxy,
    npu_bbox_coder_encode_xyxy2xywh,
    npu_bbox_coder_encode_yolo,
    npu_ciou,
    npu_diou,
    npu_giou,
    npu_iou,
    npu_multiclass_nms,
    npu_ptiou,
    npu_single_level_responsible_flags,
)
from torch_npu.contrib.function._elementwise import (
    dropout_with_byte_mask,
    npu_fast_condition_index_put,
    roll,
)

__all__ = [
    "dropout_with_byte_mask",
    "fuse_add_softmax_dropout",
    "matmul_transpose",
    "npu_batched_multiclass_nms",
    "npu_bbox_coder_decode_xywh2xyxy",
    "npu_bbox_coder_encode_xyxy2xywh",
    "npu_bbox_coder_encode_yolo",
    "npu_ciou",
    "npu_diou",
    "npu_fast_condition_index_put",
    "npu_fused_attention",
    "npu_fused_attention_with_layernorm",
    "npu_giou",
    "npu_iou",
    "npu_multiclass_nms",
    "npu_ptiou",
    "npu_single_level_responsible_flags",
    "roll",
]

also_import_as(
    __name__,
    {
        _attention: "fuse_add_softmax_dropout fused_attention matmul_transpose",
        _detection: "anchor_generator bbox_coder iou nms",
        _elementwise: "index_op npu_functional roll",
    },
)
