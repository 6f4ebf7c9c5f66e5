"""Where ComfyUI's node library and search find each node."""

# By node id: its subcategory, and the words that find it besides those of its name.
# The search ranks these last, so the commonest jobs are also in the names.
CATALOGUE = {
    "LoadVARBackbone": ("infinity", "infinity, load infinity, scaleweaver"),
    "ApplyReferenceAttention": ("infinity", "adapter, scaleweaver, infinity controlnet"),
    "ApplySourceImage": ("infinity", "inpaint, outpaint, img2img, variation, edit, infinity"),
    "ApplyStyleReference": ("infinity", "style transfer, infinity"),
    "ScaleWeaverSampler": ("infinity", "infinity, var sampler, text to image"),
    "LoadPonderControlNet": ("flux", "pixelponder, load controlnet"),
    "ApplyPonderControl": ("flux", "pixelponder, flux controlnet"),
    "PonderSampler": ("flux", "pixelponder, flux controlnet"),
    "PonderTextEncode": ("flux", "pixelponder, prompt"),
    "PonderEmptyLatent": ("flux", "pixelponder"),
    "PreprocessCondition": ("conditions", "canny, edge, depth, sketch, blur, palette, grayscale"),
    "MultiConditionPatchAdapter": ("conditions", "condition set, pixelponder, scaleweaver"),
    "ApplyConditionSet": ("conditions", "union controlnet, multi controlnet"),
    "ConditionFidelity": ("conditions", "score, f1, mse"),
    "TrainScaleWeaverAdapter": ("training", "train infinity, train lora"),
    "TrainPonderControlNet": ("training", "train pixelponder, fine-tune"),
    "LoadDemoFlux": ("demo", "demo model"),
    "LoadDemoControlNet": ("demo", "demo union"),
    "DrawDemoScene": ("demo", "demo image"),
}
