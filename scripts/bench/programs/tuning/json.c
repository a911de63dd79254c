/* Checks JSON text, and copies it without its white space. */
struct reader { const char *at, *end; char *out; int depth, line; const char *error; };
int memcmp(const void *, const void *, unsigned long);
static int value(struct reader *r);

static int fail(struct reader *r, const char *why) { if (!r->error) r->error = why; return 0; }
static int peek(const struct reader *r) { return r->at < r->end ? *r->at : -1; }
static void copy(struct reader *r) { *r->out++ = *r->at++; }
static int is_digit(int c) { return c >= '0' && c <= '9'; }

static void skip(struct reader *r) {
    for (int c; (c = peek(r)) == ' ' || c == '\t' || c == '\n' || c == '\r'; r->at++) r->line += c == '\n';
}

static int digits(struct reader *r) {
    int count = 0;
    for (; is_digit(peek(r)); count++) copy(r);
    return count ? 1 : fail(r, "digit");
}

static int number(struct reader *r) {
    if (peek(r) == '-') copy(r);
    if (!digits(r)) return 0;
    if (peek(r) == '.') { copy(r); if (!digits(r)) return 0; }
    if ((peek(r) | 32) != 'e') return 1;
    copy(r);
    if (peek(r) == '+' || peek(r) == '-') copy(r);
    return digits(r);
}

static int string(struct reader *r) {
    if (peek(r) != '"') return fail(r, "string");
    for (copy(r); peek(r) != '"'; copy(r)) {
        if (peek(r) < 32) return fail(r, "control character");
        if (peek(r) != '\\') continue;
        copy(r);
        switch (peek(r)) {
        case '"': case '\\': case '/': case 'b': case 'f': case 'n': case 'r': case 't': break;
        default: return fail(r, "escape");
        }
    }
    copy(r);
    return 1;
}

static int word(struct reader *r, const char *text, int length) {
    if (r->end - r->at < length || memcmp(r->at, text, length)) return fail(r, "word");
    while (length--) copy(r);
    return 1;
}

static int items(struct reader *r, int close) {
    if (++r->depth > 64) return fail(r, "too deep");
    do {
        copy(r);
        skip(r);
        if (peek(r) == close) break;
        if (close == '}') {
            if (!string(r)) return 0;
            skip(r);
            if (peek(r) != ':') return fail(r, "colon");
            copy(r);
        }
        if (!value(r)) return 0;
        skip(r);
    } while (peek(r) == ',');
    if (peek(r) != close) return fail(r, "bracket");
    copy(r);
    r->depth--;
    return 1;
}

static int value(struct reader *r) {
    skip(r);
    switch (peek(r)) {
    case '{': return items(r, '}');
    case '[': return items(r, ']');
    case '"': return string(r);
    case 't': return word(r, "true", 4);
    case 'n': return word(r, "null", 4);
    case 'f': return word(r, "false", 5);
    default: return number(r);
    }
}

long minify(const char *text, long length, char *out) {
    struct reader r = {text, text + length, out, 0, 1, 0};
    return value(&r) ? r.out - out : -r.line;
}
