// A picture is { name, url, small }. `small` is a reduced copy of a large one, for when the tab's storage is full.
const SMALL_SIDE = 1024;
const LARGE_BYTES = 200_000;
// The server reads TIFF and PPM, which most browsers cannot.
const SERVER_ONLY = /^(II[*+]\0|MM\0[*+]|P[1-6f]\s)/;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function reduced(bitmap) {
  const scale = Math.min(1, SMALL_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.8);
}

// `limits` is the model's card. An error's message says why the file is refused.
export async function readPicture(file, limits) {
  if (file.size > limits.max_image_bytes) {
    throw new Error(`It is over this server's limit of ${limits.max_image_bytes / 2 ** 20} MiB. Shrink it.`);
  }
  const picture = { name: file.name, url: await dataUrl(file) };
  if (SERVER_ONLY.test(await file.slice(0, 4).text())) return picture;
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("It is damaged, or is not an image in a known format. Save it as JPEG or PNG.");
  });
  try {
    if (bitmap.width * bitmap.height > limits.max_image_pixels) {
      throw new Error(`It is over this server's limit of ${limits.max_image_pixels / 1e6} megapixels. Shrink it.`);
    }
    return file.size > LARGE_BYTES ? { ...picture, small: reduced(bitmap) } : picture;
  } finally {
    bitmap.close();
  }
}
