"""Real protobuf classes, made from short descriptions, to check our own codec against."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import HealthCheck, settings

Field = descriptor_pb2.FieldDescriptorProto
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def message_classes(**messages):
    """Each message maps a field's name to `(number, type)`. Every field is repeated.

    A type is the name of a scalar or of another message.
    """
    file = descriptor_pb2.FileDescriptorProto(name="test.proto", syntax="proto2")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number, label=Field.LABEL_REPEATED)
            if kind.islower():
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type = Field.TYPE_MESSAGE
                field.type_name = "." + kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in messages}
