"""Where the published VideoAlign is. It is apart from `videoalign`, so that naming it imports no torch."""

DEFAULT_SOURCE = "KlingTeam/VideoReward"
PINNED_REVISIONS = {
    DEFAULT_SOURCE: "4f26600130683e6f1de9f5d463887f28e8ef995c",
    "Qwen/Qwen2-VL-2B-Instruct": "895c3a49bc3fa70a340399125c650a463535e71c",
}
