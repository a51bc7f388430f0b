_target_: poly_loss.PolyLoss
