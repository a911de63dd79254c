/* A balanced tree, a hash table and a heap sort. */
struct node { struct node *child[2]; int key, height; };
struct table { unsigned *keys; int *counts; unsigned size, used; };
void *calloc(unsigned long, unsigned long);
void free(void *);

static int height(const struct node *n) { return n ? n->height : 0; }

static void measure(struct node *n) {
    int left = height(n->child[0]), right = height(n->child[1]);
    n->height = 1 + (left > right ? left : right);
}

static struct node *rotate(struct node *n, int side) {
    struct node *top = n->child[side];
    n->child[side] = top->child[!side];
    top->child[!side] = n;
    measure(n);
    measure(top);
    return top;
}

struct node *insert(struct node *n, int key) {
    if (!n) {
        if ((n = calloc(1, sizeof *n))) n->key = key, n->height = 1;
        return n;
    }
    if (key == n->key) return n;
    int side = key > n->key;
    struct node *below = n->child[side] = insert(n->child[side], key);
    measure(n);
    if (height(below) - height(n->child[!side]) < 2) return n;
    if (height(below->child[!side]) > height(below->child[side])) n->child[side] = rotate(below, !side);
    return rotate(n, side);
}

static unsigned slot(const struct table *t, unsigned key) {
    unsigned at = (key * 2654435761u >> 7) % t->size;
    while (t->keys[at] && t->keys[at] != key) at = (at + 1) % t->size;
    return at;
}

int count(struct table *t, unsigned key) {
    if (3 * t->used >= 2 * t->size) {
        struct table wider = {calloc(2 * t->size + 7, 4), calloc(2 * t->size + 7, 4), 2 * t->size + 7, t->used};
        if (!wider.keys || !wider.counts) return -1;
        for (unsigned i = 0; i < t->size; i++) {
            if (!t->keys[i]) continue;
            unsigned at = slot(&wider, t->keys[i]);
            wider.keys[at] = t->keys[i];
            wider.counts[at] = t->counts[i];
        }
        free(t->keys);
        free(t->counts);
        *t = wider;
    }
    unsigned at = slot(t, key);
    t->used += !t->keys[at];
    t->keys[at] = key;
    return ++t->counts[at];
}

static void sift(double *a, int root, int n) {
    for (int child; (child = 2 * root + 1) < n; root = child) {
        if (child + 1 < n && a[child] < a[child + 1]) child++;
        if (a[root] >= a[child]) return;
        double held = a[root]; a[root] = a[child]; a[child] = held;
    }
}

double trimmed_mean(double *a, int n) {
    for (int i = n / 2 - 1; i >= 0; i--) sift(a, i, n);
    for (int last = n - 1; last > 0; last--) {
        double held = a[0]; a[0] = a[last]; a[last] = held;
        sift(a, 0, last);
    }
    double sum = 0;
    for (int i = n / 10; i < n - n / 10; i++) sum += a[i];
    return n ? sum / (n - n / 10 * 2) : 0;
}
