"""The protobuf encoding of a small recall, which is most of the server's work around the search.

These are shortcuts for `amserve.transport.codecs`, which defines the format. Each returns None
for anything uncommon or malformed, and the caller then uses that module.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memmove

cnp.import_array()

cdef enum:
    MAX_REPLY_BYTES = 1 << 15
    MAX_VARINT_BYTES = 10
    # Wire types, in the low three bits of a field's tag.
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    # Tags.Kind
    KIND_NONE = 0
    KIND_TEXT = 1
    KIND_NUMBER = 2


cdef struct Reader:
    const uint8_t* position
    const uint8_t* end


cdef struct Field:
    uint64_t tag
    uint64_t number  # the value of a varint
    Reader content  # the bytes of any other wire type


cdef struct Writer:
    Py_ssize_t size
    bint has_failed
    uint8_t data[MAX_REPLY_BYTES + MAX_VARINT_BYTES]


cdef bint read_varint(Reader* reader, uint64_t* value, int max_bytes) noexcept:
    cdef int index
    cdef uint8_t byte
    value[0] = 0
    for index in range(min(max_bytes, reader.end - reader.position)):
        byte = reader.position[index]
        value[0] |= <uint64_t>(byte & 0x7F) << (7 * index)
        if byte < 0x80:
            reader.position += index + 1
            return True
    return False


cdef bint read_field(Reader* reader, Field* field) noexcept:
    cdef uint64_t length = 8
    if not read_varint(reader, &field.tag, 1):
        return False
    if field.tag & 7 == VARINT:
        return read_varint(reader, &field.number, MAX_VARINT_BYTES)
    if field.tag & 7 == DELIMITED and not read_varint(reader, &length, 4):
        return False
    if length > <uint64_t>(reader.end - reader.position):
        return False
    field.content = Reader(reader.position, reader.position + length)
    reader.position += length
    return True


cdef object decode_text(Reader content):
    try:
        return PyUnicode_DecodeUTF8(
            <const char*>content.position, content.end - content.position, NULL
        )
    except UnicodeDecodeError:
        return None


cdef object decode_vectors(Reader reader):
    cdef Field packed, dim
    cdef cnp.npy_intp shape[2]
    if not read_field(&reader, &packed) or packed.tag != 2 << 3 | DELIMITED:
        return None
    cdef uint64_t byte_count = packed.content.end - packed.content.position
    dim.number = byte_count // 4
    if reader.position < reader.end and not (read_field(&reader, &dim) and dim.tag == 3 << 3):
        return None
    if reader.position < reader.end or not 0 < dim.number <= byte_count:
        return None
    if byte_count % (4 * dim.number):
        return None
    shape[0], shape[1] = byte_count // (4 * dim.number), dim.number
    vectors = cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT32, 0)
    memcpy(cnp.PyArray_DATA(<cnp.ndarray>vectors), packed.content.position, byte_count)
    return vectors


cdef object decode_tag(Reader reader):
    cdef Field field
    if not read_field(&reader, &field) or reader.position < reader.end:
        return None
    if field.tag == 1 << 3 | DELIMITED:
        return decode_text(field.content)
    if field.tag == 2 << 3 | VARINT:
        return <int64_t>((field.number >> 1) ^ -(field.number & 1))
    return None


def decode_recall_request(bytes data not None, request_type):
    """Return the `request_type` in the serialized RecallRequest `data`, or None.

    It handles packed cues without options, with the fields in ascending order.
    """
    cdef const uint8_t* start = data
    cdef Reader reader = Reader(start, start + len(data))
    cdef Field field
    cdef uint64_t previous_tag = 0, k = 1, min_position = 0
    cdef double score, max_staleness = 0
    channel = cues = min_score = scope = where = None
    while reader.position < reader.end:
        if not read_field(&reader, &field) or field.tag <= previous_tag:
            return None
        previous_tag = field.tag
        if field.tag == 1 << 3 | DELIMITED:
            channel = decode_text(field.content)
        elif field.tag == 2 << 3 | DELIMITED:
            cues = decode_vectors(field.content)
        elif field.tag == 3 << 3 | VARINT and not field.number >> 32:
            k = field.number or 1
        elif field.tag == 4 << 3 | FIXED64:
            memcpy(&score, field.content.position, 8)
            min_score = score
        elif field.tag == 5 << 3 | DELIMITED:
            scope = decode_tag(field.content)
            if scope is None:
                return None
        elif field.tag == 7 << 3 | DELIMITED:
            where = decode_text(field.content)
            if where is None:
                return None
        elif field.tag == 8 << 3 | FIXED64:
            memcpy(&max_staleness, field.content.position, 8)
        elif field.tag == 15 << 3 | VARINT:
            min_position = field.number
        else:
            return None
    if channel is None or cues is None:
        return None
    request = request_type(channel, cues, k, min_score, scope, None, where, max_staleness)
    if min_position:
        request.min_position = min_position
    return request


cdef void write_varint(Writer* writer, uint64_t value) noexcept:
    if writer.size > MAX_REPLY_BYTES:
        writer.has_failed = True
        return
    while value > 0x7F:
        writer.data[writer.size] = value & 0x7F | 0x80
        writer.size += 1
        value >>= 7
    writer.data[writer.size] = value
    writer.size += 1


cdef void write_bytes(Writer* writer, int number, const void* data, Py_ssize_t size) noexcept:
    write_varint(writer, number << 3 | DELIMITED)
    write_varint(writer, size)
    if size > MAX_REPLY_BYTES - writer.size:
        writer.has_failed = True
        return
    memcpy(writer.data + writer.size, data, size)
    writer.size += size


cdef void wrap_field(Writer* writer, int number, Py_ssize_t start) noexcept:
    """Turn the bytes from `start` on, if there are any, into the delimited field `number`."""
    cdef Py_ssize_t size = writer.size - start
    cdef int header_size = 2 + (size >= 1 << 7) + (size >= 1 << 14)
    if writer.size + header_size > MAX_REPLY_BYTES:
        writer.has_failed = True
    elif size:
        memmove(writer.data + start + header_size, writer.data + start, size)
        writer.size = start
        write_varint(writer, number << 3 | DELIMITED)
        write_varint(writer, size)
        writer.size += size


cdef void write_rows(
    Writer* writer, int number, cnp.ndarray array, int dtype, Py_ssize_t start, Py_ssize_t stop
) noexcept:
    cdef Py_ssize_t row_count = array.shape[0], row_bytes
    if cnp.PyArray_TYPE(array) != dtype or not cnp.PyArray_ISCARRAY_RO(array) or stop > row_count:
        writer.has_failed = True
        return
    row_bytes = cnp.PyArray_NBYTES(array) // row_count
    write_bytes(writer, number, array.data + start * row_bytes, (stop - start) * row_bytes)


cdef int write_tags(Writer* writer, int number, list tags) except -1:
    cdef Py_ssize_t start = writer.size, field_start, text_count = 0, number_count = 0, size
    cdef const char* text
    cdef int64_t value
    cdef int overflow
    for tag in tags:
        if type(tag) is str:
            try:
                text = PyUnicode_AsUTF8AndSize(tag, &size)
            except UnicodeEncodeError:
                writer.has_failed = True
                continue
            write_bytes(writer, 1, text, size)
            text_count += 1
    field_start = writer.size
    for tag in tags:
        if type(tag) is int:
            value = PyLong_AsLongLongAndOverflow(tag, &overflow)
            writer.has_failed |= overflow != 0
            write_varint(writer, (<uint64_t>value << 1) ^ <uint64_t>(value >> 63))
            number_count += 1
        elif tag is not None and type(tag) is not str:
            writer.has_failed = True
    wrap_field(writer, 2, field_start)
    if 0 < max(text_count, number_count) < len(tags):
        field_start = writer.size
        for tag in tags:
            write_varint(
                writer, KIND_NONE if tag is None else KIND_TEXT if type(tag) is str else KIND_NUMBER
            )
        wrap_field(writer, 3, field_start)
    wrap_field(writer, number, start)
    return 0


cdef int write_payloads(Writer* writer, int number, list payloads) except -1:
    cdef Py_ssize_t start = writer.size, field_start, row
    cdef bytes item
    if payloads.count(None) == len(payloads):
        return 0
    for payload in payloads:
        item = payload or b""
        write_bytes(writer, 1, <const char*>item, len(item))
    field_start = writer.size
    for row in range(len(payloads)):
        if payloads[row] is None:
            write_varint(writer, row)
    wrap_field(writer, 2, field_start)
    wrap_field(writer, number, start)
    return 0


def encode_recall_reply(response, Py_ssize_t start, Py_ssize_t stop):
    """Return the rows `start` to `stop` of a RecallResponse as a serialized RecallReply, or None.

    It handles replies of up to 32 KiB with packed values, whose integers fit in 64 bits.
    """
    cdef Writer writer
    cdef Py_ssize_t field_start
    cdef cnp.ndarray values = response.values
    cdef bytes item
    if not 0 <= start < stop <= start + MAX_REPLY_BYTES // 4:
        return None
    writer.size, writer.has_failed = 0, False
    write_rows(&writer, 1, <cnp.ndarray?>response.scores, cnp.NPY_FLOAT32, start, stop)
    write_rows(&writer, 2, <cnp.ndarray?>response.found, cnp.NPY_BOOL, start, stop)
    if values is not None:
        field_start = writer.size
        write_rows(&writer, 2, values, cnp.NPY_FLOAT32, start, stop)
        write_varint(&writer, 3 << 3 | VARINT)
        write_varint(&writer, values.shape[1])
        wrap_field(&writer, 3, field_start)
    write_tags(&writer, 4, response.ids[start:stop])
    write_tags(&writer, 5, response.labels[start:stop])
    write_payloads(&writer, 6, response.payloads[start:stop])
    if response.metadata is not None:
        for text in response.metadata[start:stop]:
            item = text.encode() if text else b""
            write_bytes(&writer, 7, <const char*>item, len(item))
    if response.probabilities is not None:
        write_rows(&writer, 8, <cnp.ndarray?>response.probabilities, cnp.NPY_FLOAT32, start, stop)
    if writer.has_failed:
        return None
    return PyBytes_FromStringAndSize(<const char*>writer.data, writer.size)
