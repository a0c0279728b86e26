"""The messages of protos/inference.proto, in a descriptor pool of their own.

Generated code would register the package `inference` in the process-wide pool, where tritonclient
and kserve put theirs, and would tie us to one protobuf release. `make protos` writes the
descriptor set and this module's stub.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_set = descriptor_pb2.FileDescriptorSet.FromString(
    (files(__package__) / "inference.binpb").read_bytes()
)
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(_set.file[0].SerializeToString())
globals().update(
    (name, message_factory.GetMessageClass(message))
    for name, message in DESCRIPTOR.message_types_by_name.items()
)
