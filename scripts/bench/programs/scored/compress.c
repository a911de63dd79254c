/* LZSS with a hash of recent positions, written as bits, and its checksum. */
struct bits { unsigned char *at, *end; unsigned held; int count, overflow; };
enum { WINDOW = 4096, MAX_MATCH = 18, BUCKETS = 512 };

static void put(struct bits *b, unsigned value, int width) {
    b->held |= value << b->count;
    for (b->count += width; b->count >= 8; b->count -= 8, b->held >>= 8) {
        if (b->at < b->end) *b->at++ = b->held;
        else b->overflow = 1;
    }
}

static unsigned get(struct bits *b, int width) {
    for (; b->count < width; b->count += 8) {
        if (b->at < b->end) b->held |= *b->at++ << b->count;
        else b->overflow = 1;
    }
    unsigned value = b->held & ((1u << width) - 1);
    b->held >>= width;
    b->count -= width;
    return value;
}

static unsigned checksum(const unsigned char *data, int n) {
    unsigned low = 1, high = 0;
    for (int i = 0; i < n; i++) {
        low = (low + data[i]) % 65521;
        high = (high + low) % 65521;
    }
    return (high ^ low) & 0xffff;
}

static int bucket(const unsigned char *p) { return (p[0] * 33 * 33 + p[1] * 33 + p[2]) % BUCKETS; }

int pack(const unsigned char *data, int n, unsigned char *out, int room) {
    struct bits b = {out, out + room, 0, 0, 0};
    int latest[BUCKETS];
    for (int i = 0; i < BUCKETS; i++) latest[i] = -WINDOW;
    put(&b, n, 20);
    for (int at = 0; at < n;) {
        int length = 0, from = 0;
        if (at + 2 < n) {
            from = latest[bucket(data + at)];
            latest[bucket(data + at)] = at;
            if (at - from < WINDOW)
                while (length < MAX_MATCH && at + length < n && data[from + length] == data[at + length]) length++;
        }
        if (length < 3) {
            put(&b, data[at++] << 1, 9);
        } else {
            put(&b, 1 | (at - from) << 1 | (length - 3) << 13, 17);
            at += length;
        }
    }
    put(&b, checksum(data, n), 23);
    return b.overflow ? -1 : b.at - out;
}

int unpack(unsigned char *packed, int size, unsigned char *out, int room) {
    struct bits b = {packed, packed + size, 0, 0, 0};
    int n = get(&b, 20);
    if (n > room) return -2;
    for (int at = 0; at < n && !b.overflow;) {
        if (!get(&b, 1)) {
            out[at++] = get(&b, 8);
            continue;
        }
        int back = get(&b, 12), length = get(&b, 4) + 3;
        if (back > at || at + length > n) return -3;
        for (; length; length--, at++) out[at] = out[at - back];
    }
    return get(&b, 16) == checksum(out, n) && !b.overflow ? n : -1;
}
