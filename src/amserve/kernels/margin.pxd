# The margin score of an entry, shared by `total` and `chain`.


cdef inline float compute_margin_score(
    float cosine, const float* cue_cosines, const float* key_cosines, Py_ssize_t competitor_count
) noexcept nogil:
    """Return the part of `cosine`, between a cue and a key, that no competing key explains.

    `cue_cosines` and `key_cosines` are (competitor_count,): the cosines of the cue and of the key
    with each competitor. If the cue is the key plus uncorrelated noise, the score is `cosine`. It
    is about 0 if the cue is equally similar to a competitor, however high both cosines are.
    """
    cdef float smoothing = 0.005  # competitors within this cosine distance have little effect
    cdef float score = cosine
    cdef Py_ssize_t i
    for i in range(competitor_count):
        score = min(
            score, (cosine - cue_cosines[i] + smoothing * cosine) / (1 - key_cosines[i] + smoothing)
        )
    return score
