from platform_plugins.api import (
    TorchAttentionBackend,
    TorchAttentionImpl,
)


class AcmeAttentionImpl(TorchAttentionImpl):
    def forward(self, *args, **kwargs):
        print("acme attention ran", flush=True)
        return super().forward(*args, **kwargs)


class AcmeAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_name():
        return "ACME_ATTN"

    @staticmethod
    def get_impl_cls():
        return AcmeAttentionImpl
