/* Compiles arithmetic over the variables a to z for a stack machine, and runs it. */
enum op { PUSH, LOAD, STORE, NEGATE, ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, LESS, HALT };
struct program { const char *text; long code[256]; int length, broken; };
static void expression(struct program *p, int floor);

static void emit(struct program *p, long word) {
    if (p->length < 256) p->code[p->length++] = word;
    else p->broken = 1;
}

static int next(struct program *p) {
    while (*p->text == ' ') p->text++;
    return *p->text;
}

static void operand(struct program *p) {
    int c = next(p);
    if (c >= '0' && c <= '9') {
        long number = 0;
        while (*p->text >= '0' && *p->text <= '9') number = 10 * number + *p->text++ - '0';
        emit(p, PUSH), emit(p, number);
    } else if (c >= 'a' && c <= 'z') {
        p->text++;
        int assigns = next(p) == '=';
        if (assigns) p->text++, expression(p, 1);
        emit(p, assigns ? STORE : LOAD), emit(p, c - 'a');
    } else if (c == '-') {
        p->text++, operand(p), emit(p, NEGATE);
    } else if (c == '(') {
        p->text++, expression(p, 1);
        if (next(p) == ')') p->text++;
        else p->broken = 1;
    } else {
        p->broken = 1;
    }
}

static void expression(struct program *p, int floor) {
    static const struct { char sign, rank, op; } table[] = {
        {'<', 1, LESS}, {'+', 2, ADD}, {'-', 2, SUBTRACT}, {'*', 3, MULTIPLY}, {'/', 3, DIVIDE}, {'^', 4, POWER}};
    for (operand(p); !p->broken;) {
        int i = 0;
        while (i < 6 && table[i].sign != next(p)) i++;
        if (i == 6 || table[i].rank < floor) return;
        p->text++;
        expression(p, table[i].rank + (table[i].op != POWER));
        emit(p, table[i].op);
    }
}

static long power(long base, long exponent) {
    long result = 1;
    for (; exponent > 0; exponent /= 2, base *= base)
        if (exponent % 2) result *= base;
    return result;
}

int evaluate(const char *text, long *variables, long *result) {
    struct program p = {.text = text};
    expression(&p, 1);
    emit(&p, HALT);
    if (p.broken || next(&p)) return -1;
    long stack[128], *top = stack;
    for (const long *at = p.code;;) {
        switch (*at++) {
        case PUSH: *top++ = *at++; break;
        case LOAD: *top++ = variables[*at++]; break;
        case STORE: variables[*at++] = top[-1]; break;
        case NEGATE: top[-1] = -top[-1]; break;
        case ADD: top--, top[-1] += *top; break;
        case SUBTRACT: top--, top[-1] -= *top; break;
        case MULTIPLY: top--, top[-1] *= *top; break;
        case DIVIDE: if (!*--top) return -2; top[-1] /= *top; break;
        case POWER: top--, top[-1] = power(top[-1], *top); break;
        case LESS: top--, top[-1] = top[-1] < *top; break;
        default: *result = top[-1]; return 0;
        }
    }
}
