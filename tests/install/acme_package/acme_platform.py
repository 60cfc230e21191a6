from cpu_plugin.platform import CpuPluginPlatform


class AcmePlatform(CpuPluginPlatform):
    """The Acme card computes in host memory."""
