/* A linear solver, a median filter and shortest paths on a grid. */
static double magnitude(double x) { return x < 0 ? -x : x; }
static int clamp(int x, int size) { return x < 0 ? 0 : x >= size ? size - 1 : x; }
static void swap(double *a, double *b) { double held = *a; *a = *b; *b = held; }

int solve(int n, double *a, double *b) {
    for (int column = 0; column < n; column++) {
        int pivot = column;
        for (int row = column + 1; row < n; row++)
            if (magnitude(a[row * n + column]) > magnitude(a[pivot * n + column])) pivot = row;
        if (magnitude(a[pivot * n + column]) < 1e-12) return -1;
        for (int k = 0; k < n; k++) swap(a + pivot * n + k, a + column * n + k);
        swap(b + pivot, b + column);
        for (int row = 0; row < n; row++) {
            if (row == column) continue;
            double factor = a[row * n + column] / a[column * n + column];
            for (int k = column; k < n; k++) a[row * n + k] -= factor * a[column * n + k];
            b[row] -= factor * b[column];
        }
    }
    for (int row = 0; row < n; row++) b[row] /= a[row * n + row];
    return 0;
}

void median_filter(const unsigned char *image, unsigned char *out, int width, int height) {
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++) {
            unsigned char sorted[9];
            for (int i = 0; i < 9; i++) {
                int at = i, pixel = image[clamp(y + i / 3 - 1, height) * width + clamp(x + i % 3 - 1, width)];
                for (; at && sorted[at - 1] > pixel; at--) sorted[at] = sorted[at - 1];
                sorted[at] = pixel;
            }
            out[y * width + x] = sorted[4];
        }
}

struct queue { int *cells, head, tail; };

static void visit(struct queue *q, int *steps, const char *walls, int cell, int distance) {
    if (walls[cell] || steps[cell] >= 0) return;
    steps[cell] = distance;
    q->cells[q->tail++] = cell;
}

int shortest_path(const char *walls, int width, int height, int goal, int *steps, int *scratch) {
    struct queue q = {scratch, 0, 0};
    for (int cell = 0; cell < width * height; cell++) steps[cell] = -1;
    for (visit(&q, steps, walls, 0, 0); q.head < q.tail;) {
        int cell = q.cells[q.head++], x = cell % width, y = cell / width, distance = steps[cell] + 1;
        if (cell == goal) return steps[cell];
        if (x > 0) visit(&q, steps, walls, cell - 1, distance);
        if (y > 0) visit(&q, steps, walls, cell - width, distance);
        if (x + 1 < width) visit(&q, steps, walls, cell + 1, distance);
        if (y + 1 < height) visit(&q, steps, walls, cell + width, distance);
    }
    return -1;
}
